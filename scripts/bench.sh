#!/usr/bin/env bash
# Runs the benchmarks of the release build. Usage: bench.sh cpu|cuda
set -euo pipefail
cd "$(dirname "$0")/.."

device=${1:?usage: bench.sh cpu|cuda}
python=.venv/bin/python
flags=()
if [[ $device == cuda ]]; then flags+=(--cuda); fi

build/bench/profiler_bench | grep -vE '_(mean|stddev|cv) '
echo
build/bench/kernels_bench "${flags[@]}" --benchmark_out=build/bench/kernels.json >/dev/null
$python bench/kernels.py "$device" build/bench/kernels.json
$python bench/ranks.py build/bench/ranks_bench --device "$device"
if [[ $device == cpu ]]; then $python bench/ranks.py build/bench/ranks_bench --ranks 8 --shapes 2 3; fi
$python bench/balancing.py build/bench/planner_bench
$python bench/loss.py
$python bench/observer.py build/bin/muster
$python bench/recovery.py build/bin
$python bench/snapshot.py build/bin/muster
$python bench/goodput.py build/bin/muster
$python bench/causes.py build
$python bench/diagnosis.py build
$python bench/breakdown.py build
$python bench/scale.py build
$python bench/scale.py build --plain
