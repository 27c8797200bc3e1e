#!/usr/bin/env bash
# Builds and runs all tests and benchmarks that need a GPU.
#
#   tests/gpu.sh [PART...]             builds, and runs the parts named or all of them
#   tests/gpu.sh build FILE            only builds, into one archive: for a GPU machine with no Go
#   tests/gpu.sh run FILE [PART...]    runs from that archive, in a checkout of the same commit
#
# It needs MPS, nvcc, Open MPI, and a python3 with pytest, PyTorch, JAX, CuPy, Triton, NCCL and NVSHMEM.
# Each part's log goes to the folder LOGS.
set -euo pipefail
cd "$(dirname "$0")/.."

# The tests run side by side, and take turns on the GPU. Each benchmark then has it alone.
tests=(go python frameworks python_without_mps)
parts=("${tests[@]}" mapped collectives calls steps network plugin)
shares=6
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

packages() {
  grep -rlE --include '*_test.go' 'NoGPU|devicetest\.(Each|GPU)|ranktest\.(Each|Everywhere)' -- * |
    xargs -n 1 dirname | sort -u
}

build() {
  local package flags=(-trimpath -ldflags '-s -w')
  go build "${flags[@]}" -o "$work/multipeer" ./cmd/multipeer
  mkdir "$work/site"
  cp -R python/multipeer "$work/site"
  capi/install.sh "$work/site/multipeer/native"
  for package in $(packages); do
    go test -c -vet off "${flags[@]}" -o "$work/$package/test" "./$package"
  done
}

with_mps() (
  local folder
  folder=$(mktemp -d -p "$work")
  export CUDA_MPS_PIPE_DIRECTORY=$folder CUDA_MPS_LOG_DIRECTORY=$folder
  nvidia-cuda-mps-control -d
  trap 'echo quit | nvidia-cuda-mps-control' EXIT
  "$@"
)

# go_share N runs test N of each package, and every $shares-th after it. Each share starts at another package, so
# that it finds in the caches what the others have compiled, instead of waiting for the same compiler.
go_share() {
  local all first package names status=0
  mapfile -t all < <(packages)
  first=$((($1 - 1) * ${#all[@]} / shares))
  for package in "${all[@]:first}" "${all[@]:0:first}"; do
    names=$("$work/$package/test" -test.list ^Test | sed -n "$1~${shares}p" | paste -s -d '|')
    [[ -n $names ]] || continue
    echo "== $package, share $1, from $SECONDS s"
    (cd "$package" && "$work/$package/test" -test.v -test.timeout 8m -test.run "^($names)\$") || status=1
  done
  return "$status"
}

# Waits for all the jobs named, and fails if any has.
wait_for() {
  local job status=0
  for job in "$@"; do
    wait "$job" || status=1
  done
  return "$status"
}

pytest() { python3 -m pytest -q -p no:cacheprovider --durations 5 "$@"; }

# Most of the tests' time goes to compilers, so they run in shares. Each has its own MPS daemon: together they
# would use up one daemon's connections, and leave no room for each other's kernels.
part_go() {
  local share jobs=() status=0
  for share in $(seq "$shares"); do
    with_mps go_share "$share" &>"$work/share-$share.log" &
    jobs+=($!)
  done
  wait_for "${jobs[@]}" || status=1
  cat "$work"/share-*.log
  return "$status"
}

part_python() { with_mps pytest python/tests/test_{torch,training,blocking,arguments}.py; }
part_frameworks() { with_mps pytest python/tests/test_{nccl_programs,backend}.py; }
part_python_without_mps() { pytest python/tests/test_{training,blocking,held_streams}.py; }
part_mapped() { python3 benchmarks/mapped.py "$work/multipeer" --nvshmem "$work/nvshmem"; }
part_collectives() { python3 benchmarks/collectives.py "$work/multipeer" --nvshmem "$work/nvshmem"; }
part_calls() { python3 benchmarks/calls.py; }
part_steps() { python3 benchmarks/frameworks.py; }
part_network() { python3 benchmarks/network.py "$work/multipeer"; }
part_plugin() { python3 benchmarks/plugin.py "$work/site/multipeer/native"; }

run_part() {
  local start=$SECONDS status=0
  "part_$1" &>"$logs/$1.log" || status=$?
  grep -E '^(\||\s*--- FAIL|FAILED|ERROR|panic:)|^[0-9]+ (passed|failed)' "$logs/$1.log" || true
  echo "== $1: status $status after $((SECONDS - start)) s; see $logs/$1.log"
  return "$status"
}

run() {
  local part jobs=() failed=0 logs=${LOGS:-$(mktemp -d)}
  (($#)) || set -- "${parts[@]}"
  export REQUIRE_GPU=1 ONLY_GPU=1 PYTHONPATH=$work/site PYTHONUNBUFFERED=1
  for part in "$@"; do
    [[ $(type -t "part_$part") == function ]] || {
      echo "There is no part '$part'; choose from: ${parts[*]}" >&2
      exit 2
    }
  done
  for part in "$@"; do
    [[ " ${tests[*]} " == *" $part "* ]] || continue
    run_part "$part" &
    jobs+=($!)
  done
  if [[ " $* " =~ \ (mapped|collectives)\  ]]; then
    python3 benchmarks/with_nvshmem.py "$work/nvshmem" &
    jobs+=($!)
  fi
  wait_for "${jobs[@]}" || failed=1
  for part in "$@"; do
    [[ " ${tests[*]} " == *" $part "* ]] || run_part "$part" || failed=1
  done
  echo "== all parts took $SECONDS s"
  return "$failed"
}

case ${1:-} in
build)
  build
  tar -C "$work" -c -a -f "${2:?name the archive}" .
  ;;
run)
  tar -C "$work" -x -f "${2:?name the archive}"
  run "${@:3}"
  ;;
*)
  build
  run "$@"
  ;;
esac
