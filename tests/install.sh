#!/usr/bin/env bash
# Installs the C library and the Python package outside the checkout, and runs their tests and examples
# on the host device. `source .ci/tools` gives what it needs.
set -euo pipefail
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export MULTIPEER_DEVICE=host MULTIPEER_CACHE_DIR=$work/cache MULTIPEER_TIMEOUT=60s MULTIPEER_WAIT_TIMEOUT=60s
mpirun=(timeout 120 mpirun.openmpi --allow-run-as-root --oversubscribe -n 3)

# A repository of the files as they are now, committed or not.
snapshot() {
  git init -q "$work/repository"
  git ls-files -z --cached --others --exclude-standard |
    tar -c --null --ignore-failed-read -T - | tar -x -C "$work/repository"
  git -C "$work/repository" add .
  git -C "$work/repository" -c user.name=test -c user.email=test@localhost commit -q -m snapshot
}

install_python() {
  mkdir pip
  TMPDIR=$work/pip "${PYTHON:-python3}" -m pip wheel -q --no-index --no-build-isolation --no-clean \
    --no-cache-dir "git+file://$work/repository#subdirectory=python"
  "${PYTHON:-python3}" -m venv --system-site-packages --without-pip venv
  venv/bin/python -m pip install -q --no-index multipeer-*-py3-none-linux_*.whl
}

# pip's own clone is built again, because Go's cache knows C++ files by their folder.
install_c() {
  bash pip/pip-req-build-*/capi/install.sh first
  mv first prefix
  rm -rf pip
}

test_python() {
  venv/bin/python -m pytest -q -p no:cacheprovider repository/python/tests
  "${mpirun[@]}" venv/bin/python repository/examples/python/shift.py
  venv/bin/with-multipeer venv/bin/python -c '
import ctypes
assert ctypes.CDLL("libnccl.so.2").ncclGetUniqueId(ctypes.create_string_buffer(128)) == 0
assert "libmultipeer" in open("/proc/self/maps").read()'
}

test_c() {
  local name flags
  read -ra flags < <(PKG_CONFIG_PATH=$work/prefix/lib/pkgconfig pkg-config --cflags --libs multipeer)
  for name in errors meeting; do
    cc -std=c99 -D_POSIX_C_SOURCE=200809L -pedantic -Wall -Wextra -Werror -pthread -o "$name" \
      "repository/capi/testdata/api_$name.c" "${flags[@]}" -Wl,-rpath,"$work/prefix/lib"
  done
  LD_BIND_NOW=1 ./errors
  ./meeting unique-id
  ./meeting all-gather
  "${mpirun[@]}" ./meeting env
  MULTIPEER_P2P=off timeout 120 mpiexec.hydra -launcher fork -iface lo -n 3 ./meeting env

  # As NCCL finds its plugin. Both names must give one library, and so one Go runtime.
  LD_LIBRARY_PATH=$work/prefix/lib venv/bin/python -c '
import ctypes, os, multipeer
plugin = ctypes.CDLL("libnccl-net-multipeer.so", os.RTLD_NOW)
assert plugin._handle == ctypes.CDLL("libmultipeer.so", os.RTLD_NOW)._handle
multipeer.Transport.from_all_gather(0, 1, lambda mine: [mine]).close()
assert multipeer.library_path() not in open("/proc/self/maps").read()'
}

# build_example FOLDER OPTION...
build_example() {
  cmake -S repository/examples/mpi -B "$@" -DMPI_CXX_COMPILER=mpicxx.openmpi --log-level=WARNING >/dev/null
  cmake --build "$1" >/dev/null
}

test_cmake() {
  build_example host -DCMAKE_PREFIX_PATH="$work/prefix" -DHOST_DEVICE=ON -DCMAKE_CXX_FLAGS='-Wall -Wextra -Werror'
  "${mpirun[@]}" host/halo
  MULTIPEER_P2P=off "${mpirun[@]}" host/halo
  # For a GPU it is only built, and against the copy in the Python package.
  build_example cuda -DCMAKE_PREFIX_PATH="$(echo "$work"/venv/lib/*/site-packages/multipeer/native)" \
    -DCMAKE_CUDA_FLAGS='-Werror all-warnings'
}

# NVSHMEM's API runs on the host device under both kinds of MPI. For a GPU it is only built.
test_nvshmem() {
  local flags ring=repository/compat/nvshmem/testdata/ring home=$work/prefix/lib/multipeer/nvshmem
  read -ra flags < <(PKG_CONFIG_PATH=$work/prefix/lib/pkgconfig pkg-config --cflags --libs multipeer-nvshmem)
  flags+=(-std=c++17 -DMULTIPEER_HOST_DEVICE -DOMPI_SKIP_MPICXX "-Wl,-rpath,$home/lib")
  mpicxx.openmpi -o ring-openmpi -x c++ "$ring/ring.cu" "${flags[@]}"
  "${mpirun[@]}" ./ring-openmpi
  mpicxx.mpich -o ring-mpich -x c++ "$ring/ring.cu" "${flags[@]}"
  timeout 120 mpiexec.hydra -launcher fork -iface lo -n 3 ./ring-mpich

  local configure=(cmake -S "$ring" -B ring -DMPI_CXX_COMPILER=mpicxx.openmpi -DCMAKE_PREFIX_PATH="$work/prefix")
  "${configure[@]}" &>unasked.log || true
  if grep "NVSHMEM_DIR.*$work" ring/CMakeCache.txt; then
    echo "CMake has found our NVSHMEM without being told to." >&2
    return 1
  fi
  "${configure[@]}" -U NVSHMEM_DIR -DNVSHMEM_ROOT="$home" >/dev/null
  cmake --build ring >/dev/null
}

snapshot
cd "$work"
for step in install_python install_c test_c test_python test_cmake test_nvshmem; do
  echo "-- $step, at $SECONDS s"
  "$step"
done
