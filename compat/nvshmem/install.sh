#!/usr/bin/env bash
# Adds NVSHMEM's API to a PREFIX that has libmultipeer.so. capi/install.sh runs it. The API gets a folder of its own,
# laid out like NVIDIA's, where no build finds it unless it is told to look there.
set -euo pipefail

prefix=$(realpath "$1")
home=$prefix/lib/multipeer/nvshmem
here=$(dirname "$(realpath "$0")")
soname=libmultipeer_nvshmem.so.1
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT

cp "$here"/kernel/ptx/* "$here"/kernel/cubin/* .
gunzip ./*.gz
printf '#include "%s"\n' "$here"/*.cc >all.cc # as one file it builds much faster
"${CXX:-g++}" -std=c++17 -O1 -shared -fPIC -pthread -fvisibility=hidden -s -o "$soname" -I "$here/include" \
  -I "$prefix/include" all.cc -L "$prefix/lib" -lmultipeer -ldl "-Wl,-soname,$soname,-z,nodelete,-rpath,\$ORIGIN/../../.."

rm -rf "$home"
install -D -m 755 -t "$home/lib" "$soname"
ln -s "$soname" "$home/lib/libnvshmem_host.so"
ln -s "$soname" "$home/lib/libnvshmem.so"
"${CXX:-g++}" -c -o nothing.o -x c++ /dev/null # the headers have all the code, but nvlink warns of an empty archive
ar rc "$home/lib/libnvshmem_device.a" nothing.o
cp -R "$here/include" "$home"
ln -s ../../../../include/multipeer "$home/include/multipeer"
install -D -m 644 -t "$home/lib/cmake/nvshmem" "$here"/package/*.cmake
install -D -m 644 -t "$prefix/lib/pkgconfig" "$here"/package/*.pc
