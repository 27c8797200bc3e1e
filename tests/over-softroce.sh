#!/usr/bin/env bash
# Runs the transport's and the kernels' tests of network peers over verbs, on Soft-RoCE: see
# with-softroce.sh. Arguments go to the test programs, as in -test.v.
set -euo pipefail
cd "$(dirname "$0")/.."

# networked prints a pattern for the tests of this folder that can have network peers. The rest would
# only repeat themselves, slowly.
networked() {
  awk '/^func / { name = $2; sub(/\(.*/, "", name) }
    name ~ /^Test/ && /ranktest\.(Each|Everywhere|Networked|Mixed)/ && !seen[name]++ { print "^" name "$" }' \
    ./*_test.go | paste -sd '|'
}

# suites NETWORK ARGUMENT... One emulated CPU cannot afford the largest tests or the checking mode, nor reorder memory.
suites() {
  local folder
  for folder in transport tests/kernels; do
    (cd "$folder" &&
      RANKTEST_NETWORK=$1 "$SOFTROCE_PROGRAMS/${folder##*/}.test" \
        -test.run "$(networked)" -test.skip 'TestEightRanks|TestManyBuffers|TestLitmus|TestTheCheckingMode|/^stub' -test.short "${@:2}")
  done
}

if [[ -v SOFTROCE_PROGRAMS ]]; then # this is the virtual machine
  # Rings lent on the device, rings in host memory, and links that Exchange connects.
  for setting in MULTIPEER_IB_POOL=64M MULTIPEER_IB_POOL=1 MULTIPEER_IB_RAILS=2; do
    env "$setting" "$SOFTROCE_PROGRAMS/multipeer" check --device host --transport verbs --strict -n 2
  done
  suites verbs "$@"
  exit
fi

SOFTROCE_PROGRAMS=$(mktemp -d)
export SOFTROCE_PROGRAMS
trap 'rm -rf "$SOFTROCE_PROGRAMS"' EXIT
go test -c -o "$SOFTROCE_PROGRAMS" ./transport ./tests/kernels
go build -o "$SOFTROCE_PROGRAMS" ./cmd/multipeer
suites tcp # leaves their kernels in the cache
tests/with-softroce.sh tests/over-softroce.sh "$@"
