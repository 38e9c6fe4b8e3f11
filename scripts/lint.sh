#!/usr/bin/env bash
# Checks every source file, tests too. With --fix, only reformats them.
set -euo pipefail
cd "$(dirname "$0")/.."

ruff=.venv/bin/ruff
files() { git ls-files --cached --others --exclude-standard -- "$@"; }
mapfile -t sources < <(files '*.cc' '*.h' '*.cu' '*.cuh')

if [[ ${1:-} == --fix ]]; then
  clang-format-19 -i "${sources[@]}"
  "$ruff" check --quiet --fix-only
  exec "$ruff" format --quiet
fi

clang-format-19 --dry-run --Werror "${sources[@]}"
"$ruff" format --check --quiet
"$ruff" check --quiet
.venv/bin/mypy
files '*.sh' .ci/run | xargs shellcheck

# clang-tidy reads a build of its own, in which it sees the .cu files as the simulator does. It
# takes each target as one batch, so it finds any clash of names that a smaller batch could have.
configure() {
  cmake -S . -B build/lint -G Ninja --log-level=ERROR -DMUSTER_TESTS=ON \
    -DMUSTER_PYTHON=ON -DPython_EXECUTABLE="$PWD/.venv/bin/python" \
    -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 "$@" >/dev/null
}
configure -DMUSTER_CUDA=AUTO
if grep -q 'MUSTER_FOUND_CUDA:INTERNAL=ON' build/lint/CMakeCache.txt; then
  configure -DMUSTER_CUDA=SIMULATED
else
  echo "clang-tidy skips the CUDA code, which needs a toolkit's headers and nccl.h."
fi
cmake --build build/lint --target muster_generated >/dev/null
run-clang-tidy-19 -p build/lint -quiet -j "$(nproc)" -extra-arg=-Wno-unknown-warning-option \
  -source-filter "^$PWD/(?!build/lint/proto/|\.venv/)" 2>&1 |
  grep -vE '^([0-9]+ warnings? generated\.|)$'
