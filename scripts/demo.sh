#!/usr/bin/env bash
# Runs the main job on this machine, and prints each command before its output.
set -euo pipefail
PATH=$(cd "${1:?usage: demo.sh BIN_DIR}" && pwd):$PATH
readme=$(cd "$(dirname "$0")/.." && pwd)/README.md

folder=$(mktemp -d)
children=()
clean_up() {
  if ((${#children[@]} > 0)); then kill "${children[@]}" 2>/dev/null || true; fi
  wait
  rm -rf "$folder"
}
trap clean_up EXIT
cd "$folder"
unset MUSTER_JOB SLURM_JOB_ID

text=/usr/share/common-licenses/GPL-3
[[ -f $text ]] || text=$readme

say() { printf '\n# %s\n' "$*"; }
show() {
  printf '$ %s\n' "$*"
  "$@"
}
# Its output goes to a log, so that it does not cut into the tables.
start() {
  local log=$1
  shift
  printf '$ %s &> %s &\n' "$*" "$log"
  "$@" &>"$log" &
  children+=($!)
}

say "A daemon, and two agents that stand for two hosts. They share this machine, so they use its CPU."
start musterd.log musterd --world 4 --cp 2 --ep 2
start node1.log muster-worker --host node1 --nproc 2 --device cpu --data "$text"
start node2.log muster-worker --host node2 --nproc 2 --device cpu --data "$text"
show muster status --wait || { cat ./*.log && exit 1; }

say "Who is where."
show muster ranks
show muster topology

say "Time one op on half of the ranks. All ranks switch at the same step."
show sleep 1
show muster profile on --ops ep_dispatch --where cp=1 --wait
show sleep 1
show muster profile off --wait
show muster timings --by rank

say "Time every op, for a second."
show muster profile reset
show muster profile on --wait
show sleep 1
show muster profile off --wait
show muster timings --by group

say "Step times and the loss are always recorded."
show muster steps --last 5

say "Stop the job. Its folder still answers."
show muster stop
wait
children=()
show muster status
show grep loss node1.log
