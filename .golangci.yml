version: "2"

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - bidichk
    - copyloopvar
    - durationcheck
    - errname
    - errorlint
    - gocheckcompilerdirectives
    - gocritic
    - gocyclo
    - intrange
    - makezero
    - misspell
    - modernize
    - nilerr
    - nolintlint
    - reassign
    - revive
    - sloglint
    - testifylint
    - thelper
    - unconvert
    - unparam
    - usetesting
    - wastedassign
  settings:
    gocyclo:
      min-complexity: 20
    govet:
      enable: [deepequalerrors, nilness, sortslice, unusedwrite]
    nolintlint:
      require-explanation: true
      require-specific: true
    thelper:
      test:
        begin: false # Bodies of table tests and of ranks take a *testing.T too.
  exclusions:
    presets:
      - std-error-handling # Close, Remove and printing.
    rules:
      # Records and C status codes that also serve as errors keep the names of what they mirror.
      - linters: [errname]
        text: "`(Fault|LongWait|Result|Return)`"

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/multipeer/multipeer]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
