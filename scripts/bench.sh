#!/usr/bin/env bash
# Runs the benchmarks of the release build. Usage: bench.sh cpu|cuda
set -euo pipefail
cd "$(dirname "$0")/.."

device=${1:?usage: bench.sh cpu|cuda}
python=python3
$python -c 'import torch' 2>/dev/null || python=build/tools/torch/bin/python
if ! command -v $python >/dev/null; then
  echo "The baseline needs PyTorch. Install it for python3, or install micromamba." >&2
  exit 1
fi
flags=()
if [[ $device == cuda ]]; then flags+=(--cuda); fi

build/bench/profiler_bench | grep -vE '_(mean|stddev|cv) '
echo
build/bench/kernels_bench "${flags[@]}" --benchmark_out=build/bench/kernels.json >/dev/null
$python bench/kernels.py "$device" build/bench/kernels.json
$python bench/ranks.py build/bench/ranks_bench --device "$device"
