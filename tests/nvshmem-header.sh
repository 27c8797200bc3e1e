#!/usr/bin/env bash
# Compares the functions and constants of compat/nvshmem/include with NVIDIA's headers. `source .ci/tools` gives what it needs.
set -euo pipefail
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export LC_ALL=C
ours=(-I compat/nvshmem/include -I devicehandle/include)
theirs=(-isystem "$NVSHMEM_HOME/include" -DNVSHMEM_HOSTLIB_ONLY)
nvcc=(nvcc -std=c++17 -arch sm_90 -w)
printf '#include <nvshmem.h>\n#include <nvshmemx.h>\n' >"$work/both.cu"

# What docs/reference/nvshmem.md lists as left out, and two slips in NVIDIA's declarations: a size of 6 bits, and no root.
left_out='_qp_|_tile_|_warpgroup$|^nvshmemx_team_(init|get_uniqueid)$|^nvshmemx_put6_|^nvshmemx_broadcastmem_(warp|block)$'

functions() { "${nvcc[@]}" "$@" -E "$work/both.cu" | grep -oP '\bnvshmemx?_\w+(?<!_t)(?= ?\()' | sort -u; }
functions "${ours[@]}" >"$work/our-names"
functions "${theirs[@]}" | grep -vE "$left_out" >"$work/their-names"
if comm -13 "$work/our-names" "$work/their-names" | grep .; then
  echo "These functions are missing." >&2
  exit 1
fi

# The structs have other names inside, so a signature is printed with the documented ones.
{
  cat "$work/both.cu"
  echo '#include <iostream>'
  echo 'template <class T> void show(const char* name) { std::cout << name << __PRETTY_FUNCTION__ << std::endl; }'
  echo 'int main() {'
  sed 's/.*/show<decltype(&)>("&");/' "$work/their-names"
  grep -oP '^(?!#).*' compat/nvshmem/include/multipeer_nvshmem/constants.h | grep -oP '\bNVSHMEMX?_\w+' |
    sed 's/.*/show<char[2 + &]>("&");/'
  echo 'show<char[sizeof(nvshmemx_uniqueid_t)]>("id"); }'
} >"$work/show.cu"

show() {
  "${nvcc[@]}" "$@" -o "$work/show" "$work/show.cu"
  "$work/show" | sed -E 's/_v[0-9]+\b/_t/g'
}
# Our headers register the file with the library, which this program does without.
echo '#include <multipeer_nvshmem/library.h>
namespace multipeer::nvshmem::library { void add_writer(StateWriter) {} void remove_writer(StateWriter) {} }' >"$work/none.cc"
show "${ours[@]}" "$work/none.cc" >"$work/ours"
show "${theirs[@]}" >"$work/theirs"
diff "$work/ours" "$work/theirs"
