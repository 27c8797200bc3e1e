#!/usr/bin/env bash
# Runs a command beside a private Slurm cluster, and stops the cluster afterwards.
#
#   tests/with-slurm.sh srun -N 2 -n 4 --mpi=pmix multipeer check
#
# The two nodes, "localhost" and "second", are both this machine. The daemons listen on loopback, run as
# the caller, and have a configuration and a munge key of their own, so no system service is touched.
set -euo pipefail
PATH=$PATH:/usr/sbin

if (($# == 0)); then
  echo "usage: $0 COMMAND [ARGUMENT...]" >&2
  exit 2
fi

dir=$(mktemp -d)
daemons=()

stop() {
  # In reverse, because Slurm needs munge to the end.
  for ((i = ${#daemons[@]} - 1; i >= 0; i--)); do
    kill "${daemons[i]}" 2>/dev/null || true
    wait "${daemons[i]}" || true
  done
  rm -rf "$dir"
}
trap stop EXIT
trap 'exit 1' INT TERM

# start NAME COMMAND... runs a daemon in the background, with its output in NAME.log.
start() {
  "${@:2}" >"$dir/$1.log" 2>&1 </dev/null &
  daemons+=($!)
}

# await WHAT COMMAND... repeats a command until it succeeds.
await() {
  local deadline=$((SECONDS + 30))
  until "${@:2}"; do
    if ((SECONDS > deadline)) || ! kill -0 "${daemons[-1]}" 2>/dev/null; then
      echo "$0: $1 did not start" >&2
      tail -n 20 "$dir"/*.log >&2
      exit 1
    fi
    sleep 0.05
  done
}

listening() { grep -qs "$(printf ':%04X 0*:0000 0A' "$1")" /proc/net/tcp /proc/net/tcp6; }
nodes_idle() { [[ $(sinfo --noheader --format '%D %t' 2>/dev/null) == "2 idle" ]]; }

# Slurm must be told its ports. These lie below the ones that the kernel hands out, and clusters
# that start together, before any listens, differ by their process ids.
port=$((10000 + $$ % 3000 * 3))
while listening $port || listening $((port + 1)) || listening $((port + 2)); do
  port=$((port + 3))
done

chmod 755 "$dir" # munged wants a socket that all can reach
mkdir "$dir"/{state,localhost,second,tmp-localhost,tmp-second}
(umask 077 && head -c 128 /dev/urandom >"$dir/munge.key")

export SLURM_CONF=$dir/slurm.conf
cat >"$SLURM_CONF" <<EOF
ClusterName=private
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$port
# Jobs of two such clusters must differ in their ids, as they would in one.
FirstJobId=$port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthType=auth/munge
AuthInfo=socket=$dir/munge.socket

StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/%n
TmpFS=$dir/tmp-%n
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/%n.pid
MailProg=/bin/true

ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2

# A first node named localhost would stand for every name.
NodeName=second NodeAddr=127.0.0.1 Port=$((port + 2)) CPUs=64
NodeName=localhost NodeAddr=127.0.0.1 Port=$((port + 1)) CPUs=64
PartitionName=all Nodes=ALL Default=YES State=UP
EOF

start munged munged --foreground --socket="$dir/munge.socket" --key-file="$dir/munge.key" \
  --pid-file="$dir/munged.pid" --seed-file="$dir/munged.seed"
await munged test -S "$dir/munge.socket"
start slurmctld slurmctld -D
await slurmctld listening $port
start localhost slurmd -D -N localhost
start second slurmd -D -N second
await slurmd nodes_idle

"$@"
