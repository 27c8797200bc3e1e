#!/usr/bin/env bash
# Builds libmultipeer.so, and installs it under PREFIX with its headers, a CMake package, a
# pkg-config file, and NCCL's and NVSHMEM's APIs. The prefix can be moved afterwards. Needs Go and g++.
set -euo pipefail

if (($# != 1)) || [[ -z $1 || $1 == -* ]]; then
  echo "usage: $0 PREFIX" >&2
  exit 2
fi
command -v go >/dev/null || {
  echo "$0: Go is needed to build the library: see https://go.dev/doc/install" >&2
  exit 1
}
command -v "${CXX:-g++}" >/dev/null || {
  echo "$0: ${CXX:-g++} is needed to build the library: install it, or name another C++ compiler in CXX" >&2
  exit 1
}
mkdir -p "$1"
prefix=$(realpath "$1")
cd "$(dirname "$(realpath "$0")")"

soname=libmultipeer.so.1
version=$(sed -n 's/^#define MP_VERSION_[A-Z]* //p' include/multipeer.h | paste -s -d .)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# The library exports what its headers declare, and nothing of Go's runtime or its own kernels.
functions=$(grep -ohE '\bmp_[a-z_]+\(' include/*.h | sort -u | tr '(\n' '; ')
echo "{ global: $functions mp_python_*; ncclNet*; local: *; };" >"$scratch/exports"

# go-nvml needs lazy binding, which neither ctypes nor NCCL gives: hence purego_nvml.
CGO_ENABLED=1 go build -buildmode=c-shared -tags purego_nvml -trimpath -buildvcs=false -o "$scratch/$soname" \
  -ldflags "-s -w -extldflags '-Wl,-soname,$soname -Wl,--version-script,$scratch/exports'" .

install -D -m 755 -t "$prefix/lib" "$scratch/$soname"
ln -sf "$soname" "$prefix/lib/libmultipeer.so"
ln -sf "$soname" "$prefix/lib/libnccl-net-multipeer.so"

# A preloaded library would bring the system's libstdc++ into programs that ship a later one.
echo '{ global: nccl*; local: *; };' >"$scratch/nccl-exports"
printf '#include "%s"\n' "$PWD"/../compat/nccl/*.cc >"$scratch/nccl.cc" # as one file it builds much faster
"${CXX:-g++}" -std=c++17 -O1 -shared -fPIC -pthread -static-libstdc++ -static-libgcc -s -o "$scratch/libnccl.so.2" \
  -I include -DMULTIPEER_SONAME="\"$soname\"" "$scratch/nccl.cc" -ldl \
  -Wl,-soname,libnccl.so.2,--version-script,"$scratch/nccl-exports" -Wl,--disable-new-dtags,-rpath,"\$ORIGIN/.."
install -D -m 755 -t "$prefix/lib/multipeer" "$scratch/libnccl.so.2"
ln -sf libnccl.so.2 "$prefix/lib/multipeer/libnccl.so"
install -D -m 755 -t "$prefix/bin" ../compat/with-multipeer

install -D -m 644 -t "$prefix/include" include/*.h
rm -rf "$prefix/include/multipeer"
cp -R ../devicehandle/include/multipeer "$prefix/include"

# configure FILE FOLDER installs package/FILE.in with its blanks filled.
configure() {
  mkdir -p "$prefix/$2"
  sed -e "s/@VERSION@/$version/" -e "s/@SONAME@/$soname/" "package/$1.in" >"$prefix/$2/$1"
}
configure multipeer.pc lib/pkgconfig
configure multipeer-config.cmake lib/cmake/multipeer
configure multipeer-config-version.cmake lib/cmake/multipeer

bash ../compat/nvshmem/install.sh "$prefix"

echo "Installed multipeer $version in $prefix"
