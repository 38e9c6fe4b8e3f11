#!/usr/bin/env bash
# Builds libmuster for this machine's GPU, checks and measures it there, and writes one report.
#
#   gpu-check.sh [--rehearse] [STAGE...]
#
# KIT is a folder from gpu-kit.sh, and REPORT the file to write. A rehearsal needs no GPU: it makes
# the same build, and then runs the stages with the programs of `make test` in place of it.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

readonly all_stages=(build kernels suite graphs plugin sanitizer ranks)
declare -rA titles=(
  [build]="Build" [kernels]="Kernel benchmarks" [suite]="Shared suite" [graphs]="Graph capture"
  [plugin]="NCCL profiler plugin" [sanitizer]="compute-sanitizer" [ranks]="Four processes on one GPU"
)
# Seconds. A stage gets its own limit or what is left of the whole, whichever is less.
declare -rA limits=(
  [build]=300 [kernels]=70 [suite]=200 [graphs]=60 [plugin]=70 [sanitizer]=90 [ranks]=300
)
readonly whole_limit=465 skipped=77 timed_out=124

work=${WORK:-build/gpu-check}
kit=${KIT:-build/gpu-kit}
report=${REPORT:-$work/report.md}
rehearsing=false

die() {
  echo "gpu-check: $*" >&2
  exit 2
}

# Runs a command within what is left of the stage's time.
in_time() {
  ((deadline > SECONDS)) || return $timed_out
  timeout --kill-after 3 $((deadline - SECONDS)) "$@"
}

# A stage's line in the report. Each stage also writes a log, and returns its status.
say() { echo -n "$* " >>"$work/$stage.summary"; }

count_tests() {
  local count=(grep --count --extended-regexp)
  local passed
  passed=$("${count[@]}" '^\[ +OK \]' "$1")
  say "$passed passed, $("${count[@]}" '^\[ +FAILED +\].* ms\)$' "$1") failed," \
    "$("${count[@]}" '^\[ +SKIPPED \].* ms\)$' "$1") skipped."
  ((passed > 0))
}

run_tests() {
  in_time "$programs/tests/library_test" --gtest_filter="$1"
  local status=$?
  count_tests "$work/$stage.log" || ((status != 0)) || status=1
  return $status
}

stage_build() {
  local flags=(-DMUSTER_CUDA=ON -DMUSTER_CPU=OFF -DMUSTER_PROGRAMS=OFF -DMUSTER_TESTS=ON
    -DCMAKE_CUDA_ARCHITECTURES="$architectures" -DCMAKE_CXX_FLAGS_RELEASE="-O2 -DNDEBUG")
  if command -v ninja >/dev/null; then flags+=(-G Ninja); fi
  if [[ -d $kit ]]; then flags+=(-DMUSTER_KIT="$(realpath "$kit")"); fi
  if ! in_time cmake -S . -B "$work/build" "${flags[@]}"; then
    [[ -d $kit ]] || say "$kit is missing: run \`make gpu-kit\` where there is a network."
    return 1
  fi
  in_time cmake --build "$work/build" --parallel "$(nproc)" \
    --target library_test kernels_bench real_nccl_test
}

stage_kernels() {
  local results=$work/kernels.json device=cuda size=()
  if $rehearsing; then device=cpu size=(--tiny); fi
  in_time "$programs/bench/kernels_bench" --cuda "${size[@]}" --benchmark_out="$results" \
    >"$work/kernels.txt" || return
  { echo '```' && cat "$work/kernels.txt" && echo '```'; } >"$work/figures.md"
  if ! in_time python3 -c "import torch; torch.zeros(1, device='$device')"; then
    say "Beside a copy only, since python3 has no PyTorch for this device."
    return 0
  fi
  in_time python3 bench/kernels.py $device "$results" >"$work/kernels.md" || return
  mv "$work/kernels.md" "$work/figures.md"
  say "Beside a copy and PyTorch."
}

stage_suite() { run_tests '-Graphs.*:*/cpu'; }
stage_graphs() { run_tests 'Graphs.*'; }

# Two processes on one GPU. The simulator's NCCL loads no plugin, so a rehearsal cannot run it.
stage_plugin() {
  if $rehearsing; then
    say "It needs a real NCCL."
    return $skipped
  fi
  CUDA_VISIBLE_DEVICES=$first_gpu in_time "$programs/tests/plugin/real_nccl_test" \
    "$(realpath "$programs/lib/libnccl-profiler-muster.so")"
  local status=$?
  if ((status == skipped)); then
    say "$(sed -n 's/^Skipped: //p;T;q' "$work/$stage.log")"
  else
    count_tests "$work/$stage.log" || ((status != 0)) || status=1
  fi
  return $status
}

# Usage: sanitize TOOL COMMAND...
# With no driver compute-sanitizer crashes any program, so a rehearsal only lets it read its flags.
sanitize() {
  local sanitizer=(compute-sanitizer --tool "$1" --error-exitcode 9 --report-api-errors no)
  if $rehearsing; then
    "${sanitizer[@]}" --version && in_time "${@:2}"
  else
    CUDA_VISIBLE_DEVICES=$first_gpu in_time "${sanitizer[@]}" "${@:2}"
  fi
}

# One GPU leaves the tests of one rank. The benchmark adds the kernels' paths for other ranks' rows.
stage_sanitizer() {
  if ! command -v compute-sanitizer >/dev/null; then
    say "compute-sanitizer is not installed."
    return $skipped
  fi
  local filter='-Profil*:Session*:*Selftest*' tool pids=() status=0
  if $rehearsing; then filter='*OnOneRank/*gpu'; fi
  for tool in memcheck racecheck synccheck; do
    { sanitize "$tool" "$programs/bench/kernels_bench" --cuda --tiny &&
      sanitize "$tool" "$programs/tests/library_test" --gtest_filter="$filter"; } &>"$work/$tool.txt" &
    pids+=($!)
  done
  for tool in memcheck racecheck synccheck; do
    wait "${pids[0]}" || status=$?
    pids=("${pids[@]:1}")
    cat "$work/$tool.txt"
    if grep --quiet 'Device not supported' "$work/$tool.txt"; then
      say "compute-sanitizer does not support this device."
      wait
      return $skipped
    fi
    say "$tool:"
    count_tests "$work/$tool.txt" || ((status != 0)) || status=1
  done
  return $status
}

# With several GPUs the suite has run these ranks already, and a few tests will do.
stage_ranks() {
  local program=$programs/tests/library_test filter='*' store rank pids=() status=0
  if ((${#gpus[@]} > 1)); then filter='*OnTwoRanks*:Failures*:Graphs*'; fi
  if $rehearsing; then program=build/tests/library_test filter='*/cpu'; fi
  store=$(mktemp -d)
  for rank in 0 1 2 3; do
    CUDA_VISIBLE_DEVICES=$first_gpu MUSTER_TEST_PROCESSES=4 MUSTER_TEST_RANK=$rank \
      MUSTER_TEST_STORE=$store timeout --kill-after 3 $((deadline - SECONDS)) \
      "$program" --gtest_filter="$filter" &>"$work/rank-$rank.txt" &
    pids+=($!)
  done
  for _ in "${pids[@]}"; do
    wait -n
    local ended=$?
    ((status > 1 || ended == 0)) || status=$ended
    # The others would wait in vain for one that has crashed.
    if ((ended > 1)); then jobs -pr | xargs --no-run-if-empty kill; fi
  done
  rm -rf "$store"
  tail --verbose --lines +1 "$work"/rank-?.txt
  say "On rank 0,"
  count_tests "$work/rank-0.txt" || ((status != 0)) || status=1
  return $status
}

# Sets gpus, architectures and first_gpu.
find_gpus() {
  PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
  command -v nvcc >/dev/null || die "found no GPU to use: there is no nvcc on PATH or in CUDA_HOME"
  nvcc -o "$work/list_gpus" scripts/list_gpus.cc || die "nvcc cannot build a program"
  local listed
  if $rehearsing; then
    listed="90 none: this is a rehearsal on the simulated GPU and the CPU"
  else
    listed=$("$work/list_gpus" 2>&1) || die "this machine has no GPU that CUDA can use: $listed"
  fi
  mapfile -t gpus < <(cut -d' ' -f2- <<<"$listed")
  architectures=$(cut -d' ' -f1 <<<"$listed" | sort -u | paste -sd';')
  first_gpu=${CUDA_VISIBLE_DEVICES:-0}
  first_gpu=${first_gpu%%,*}
}

# A machine with PyTorch often has NCCL only as its Python package.
find_nccl() {
  if [[ -z ${NCCL_HOME:-} ]] && ! nvcc -E -x c++ -include nccl.h /dev/null &>/dev/null; then
    NCCL_HOME=$(python3 -c 'import nvidia.nccl; print(*nvidia.nccl.__path__)' 2>/dev/null) ||
      die "found no NCCL: set NCCL_HOME to the folder with its include/ and lib/"
  fi
  [[ -n ${NCCL_HOME:-} ]] || return 0
  export NCCL_HOME LD_LIBRARY_PATH=$NCCL_HOME/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}

nccl_version() {
  printf '#include <nccl.h>\nNCCL_MAJOR NCCL_MINOR NCCL_PATCH\n' >"$work/version.cc"
  nvcc -E ${NCCL_HOME:+-I"$NCCL_HOME/include"} "$work/version.cc" | tail -1 | xargs | tr ' ' .
}

# Adds the stage's row to `rows`, and the stage to `failed` if it did.
run_stage() {
  stage=$1
  local start=$SECONDS limit=${limits[$1]} status result
  : >"$work/$stage.summary"
  deadline=$((start + limit < whole_limit ? start + limit : whole_limit))
  if $rehearsing; then deadline=$((start + 3 * limit)); fi
  if ((deadline > start)); then "stage_$stage"; else (exit $timed_out); fi &>"$work/$stage.log"
  status=$?
  case $status in
  0) result=passed ;;
  "$skipped") result=skipped ;;
  "$timed_out") result="OUT OF TIME" failed+=("$stage") ;;
  *) result="FAILED ($status)" failed+=("$stage") ;;
  esac
  rows+=("| ${titles[$stage]} | $result | $((SECONDS - start)) | $(<"$work/$stage.summary")|")
  echo "${rows[-1]}"
}

write_report() {
  printf '# GPU check: %s\n\n' "$([[ ${failed[*]} ]] && echo FAILED || echo passed)"
  printf -- '- GPU: %s\n' "${gpus[@]}"
  echo "- $(nvcc --version | grep -o 'release [0-9.]*' | sed s/release/CUDA/), NCCL $(nccl_version)"
  echo "- $(date -u +%F), commit $(git describe --always --dirty 2>/dev/null || echo unknown)"
  printf '\n| Stage | Result | Seconds | Details |\n|---|---|---|---|\n'
  printf '%s\n' "${rows[@]}"
  if [[ -f $work/figures.md ]] && ! $rehearsing; then
    printf '\n## Figures\n\n'
    cat "$work/figures.md"
  fi
  if grep --quiet --no-messages ': Skipped$' "$work"/*.log; then
    printf '\n## Why tests were skipped\n\n'
    cat "$work"/{suite,graphs}.log "$work/rank-0.txt" 2>/dev/null |
      sed -n '/: Skipped$/{n;p}' | sort | uniq -c | sed 's/^ *\([0-9]*\)/- \1 times:/'
  fi
  for stage in "${failed[@]}"; do
    printf '\n## %s: its log\n\n~~~\n' "${titles[$stage]}"
    grep --invert-match --extended-regexp '^(\[ +(OK|SKIPPED) \]|\[-+\]|$)' "$work/$stage.log" |
      tail -300
    echo '~~~'
  done
}

if [[ ${1:-} == --rehearse ]]; then rehearsing=true && shift; fi
(($# > 0)) || set -- "${all_stages[@]}"
for stage; do
  [[ -v titles[$stage] ]] || die "'$stage' is none of the stages, which are: ${all_stages[*]}"
done
mkdir -p "$work" "$(dirname "$report")" || exit
find_gpus
find_nccl
rm -f "$work"/*.{log,txt} "$work/figures.md" "$report"
programs=$work/build
if $rehearsing; then programs=build/sim; fi

rows=() failed=()
for stage; do
  run_stage "$stage"
  [[ ${failed[*]} != build ]] || break
done
write_report >"$report"
echo "The report is in $report."
[[ ! ${failed[*]} ]]
