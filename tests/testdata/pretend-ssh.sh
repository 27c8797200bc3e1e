#!/bin/sh
# Stands in for ssh when a launcher starts its daemon on another node: runs the command on this
# machine, with an identity and a temporary folder of that node's own.
while [ "${1#-}" != "$1" ]; do shift; done
export MULTIPEER_HOST_ID="$1" TMPDIR="${TMPDIR:-/tmp}/$1"
mkdir -p "$TMPDIR"
shift
exec sh -c "$*"
