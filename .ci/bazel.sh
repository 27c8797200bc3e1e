#!/usr/bin/env bash
# Refreshes the BUILD files and MODULE.bazel's list of Go modules, without Bazel. With --check it changes
# nothing, and fails if they are stale. Needs gazelle, which .ci/tools installs.
set -euo pipefail
cd "$(dirname "$0")/.."

case $* in
  '') mode=fix ;;
  --check) mode='diff' ;;
  *) echo "usage: $0 [--check]" >&2 && exit 2 ;;
esac
# shellcheck source=.ci/tools
command -v gazelle >/dev/null || source .ci/tools
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Prints the path of each module that go.mod requires directly, and Bazel's name for it.
modules() {
  awk '/^\t/ && !/indirect/ {
    slash = index($1, "/")
    name = substr($1, slash + 1)
    count = split(substr($1, 1, slash - 1), host, ".")
    for (i = 1; i <= count; i++) name = host[i] "_" name
    gsub(/[^A-Za-z0-9]/, "_", name)
    print $1, tolower(name)
  }' go.mod
}

{
  sed '/^    go_deps,$/q' MODULE.bazel
  modules | awk '{ print "    \"" $2 "\"," }' | LC_ALL=C sort
  echo ')'
} >"$scratch/MODULE.bazel"

# Offline, gazelle drops the imports of modules that it has not been told of.
modules | awk '{ printf "go_repository(name = \"%s\", importpath = \"%s\")\n", $2, $1 }' >"$scratch/WORKSPACE"
update() { gazelle -mode "$mode" -build_file_name BUILD -external static -repo_config "$scratch/WORKSPACE" -strict; }

if [[ $mode == fix ]]; then
  cp "$scratch/MODULE.bazel" .
  update
elif ! diff -u MODULE.bazel "$scratch/MODULE.bazel" || ! update; then
  echo "Bazel's files are stale: run .ci/bazel.sh." >&2
  exit 1
fi
