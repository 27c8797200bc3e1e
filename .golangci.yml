version: "2"

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - bidichk
    - copyloopvar
    - depguard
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
    # The layers of docs/architecture.md, from the bottom. Each rule keeps a layer from importing those above it. Go's own
    # rules for internal folders and import cycles do the rest.
    depguard:
      rules:
        basics:
          files:
            - "${base-path}/internal/abi/**"
            - "${base-path}/internal/env/**"
            - "${base-path}/internal/errmsg/**"
            - "${base-path}/internal/layout/**"
            - "${base-path}/internal/probe/**"
            - "${base-path}/devicehandle/**"
            - "${base-path}/mnnvl/**"
            - "!$test"
          list-mode: lax
          allow:
            - github.com/multipeer/multipeer/internal/abi
            - github.com/multipeer/multipeer/internal/env
            - github.com/multipeer/multipeer/internal/errmsg
            - github.com/multipeer/multipeer/internal/layout
          deny:
            - pkg: github.com/multipeer/multipeer/
        connections:
          files:
            - "${base-path}/internal/wire/**"
            - "${base-path}/internal/control/**"
            - "${base-path}/internal/flow/**"
            - "${base-path}/internal/shmpipe/**"
            - "${base-path}/internal/fdpass/**"
            - "${base-path}/internal/usersocket/**"
            - "${base-path}/internal/waits/**"
            - "${base-path}/bootstrap/**"
            - "!$test"
          list-mode: lax
          allow:
            - github.com/multipeer/multipeer/internal/abi
            - github.com/multipeer/multipeer/internal/env
            - github.com/multipeer/multipeer/internal/errmsg
            - github.com/multipeer/multipeer/internal/wire
            - github.com/multipeer/multipeer/internal/shmpipe
            - github.com/multipeer/multipeer/internal/fdpass
            - github.com/multipeer/multipeer/internal/usersocket
            - github.com/multipeer/multipeer/internal/waits
            - github.com/multipeer/multipeer/internal/control
            - github.com/multipeer/multipeer/bootstrap
          deny:
            - pkg: github.com/multipeer/multipeer/
        devices:
          files:
            - "${base-path}/internal/backend/**"
            - "${base-path}/internal/queue/**"
            - "${base-path}/device/**"
            - "!$test"
          list-mode: lax
          allow:
            - github.com/multipeer/multipeer/internal/abi
            - github.com/multipeer/multipeer/internal/env
            - github.com/multipeer/multipeer/internal/errmsg
            - github.com/multipeer/multipeer/internal/layout
            - github.com/multipeer/multipeer/internal/backend
            - github.com/multipeer/multipeer/device
          deny:
            - pkg: github.com/multipeer/multipeer/
        # The kinds of peer know nothing of each other or of transport, and meet only through the control plane.
        peers:
          files:
            - "${base-path}/self/**"
            - "${base-path}/nvl/**"
            - "${base-path}/ibgda/**"
            - "${base-path}/socket/**"
            - "${base-path}/topology/**"
            - "${base-path}/internal/subtransport/**"
            - "!$test"
          deny:
            - pkg: github.com/multipeer/multipeer/bootstrap
            - pkg: github.com/multipeer/multipeer/transport
            - pkg: github.com/multipeer/multipeer/collective
            - pkg: github.com/multipeer/multipeer/internal/kernels
            - pkg: github.com/multipeer/multipeer/internal/check
            - pkg: github.com/multipeer/multipeer/internal/litmus
            - pkg: github.com/multipeer/multipeer/self$
            - pkg: github.com/multipeer/multipeer/nvl$
            - pkg: github.com/multipeer/multipeer/ibgda$
            - pkg: github.com/multipeer/multipeer/socket$
        # The same holds for the packages that connect them.
        connectors:
          files:
            - "${base-path}/transport/internal/{mapped,rdma,tcp}/**"
            - "!$test"
          list-mode: lax
          allow:
            - github.com/multipeer/multipeer/transport/internal/mapped/internal
            - github.com/multipeer/multipeer/transport/internal/tcp/internal
          deny:
            - pkg: github.com/multipeer/multipeer/bootstrap
            - pkg: github.com/multipeer/multipeer/transport
        # These move data by the public calls of transport alone.
        users-of-transport:
          files:
            - "${base-path}/collective/**"
            - "${base-path}/internal/kernels/**"
            - "!$test"
          deny:
            - pkg: github.com/multipeer/multipeer/internal/control
            - pkg: github.com/multipeer/multipeer/internal/wire
            - pkg: github.com/multipeer/multipeer/internal/flow
            - pkg: github.com/multipeer/multipeer/internal/queue
            - pkg: github.com/multipeer/multipeer/internal/subtransport
            - pkg: github.com/multipeer/multipeer/self
            - pkg: github.com/multipeer/multipeer/nvl
            - pkg: github.com/multipeer/multipeer/ibgda
            - pkg: github.com/multipeer/multipeer/socket
        # Only tests use the stand-ins.
        testkit:
          files:
            - "$all"
            - "!${base-path}/internal/testkit/**"
            - "!$test"
          deny:
            - pkg: github.com/multipeer/multipeer/internal/testkit
            - pkg: github.com/multipeer/multipeer/bootstrap/launchtest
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
        text: "`(Fault|SpaceFault|LongWait|Result|Return)`"
      # The linter does not see that core.Of reaches these through a generic interface.
      - linters: [unused]
        path: ^(device|internal/backend/core)/
        text: (field|type) hidden is|field state is|\.hiddenState is

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/multipeer/multipeer]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
