#!/bin/sh
# Stands in for ssh when Open MPI starts its daemon on another node: runs the command on this machine,
# with a temporary folder of that node's own.
TMPDIR=${TMPDIR:-/tmp}/$1
export TMPDIR
mkdir -p "$TMPDIR"
shift
exec sh -c "$*"
