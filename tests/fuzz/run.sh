#!/usr/bin/env bash
# Usage: run.sh PROGRAM FUZZER [LIBFUZZER'S FLAG | CORPUS]...
# Starts from the fuzzer's lines in seeds.txt, and leaves a failing input beside the program.
set -euo pipefail

program=$1 fuzzer=$2
shift 2
seeds=$(mktemp -d)
trap 'rm -r "$seeds"' EXIT
count=0
while read -r name input; do
  count=$((count + 1))
  [[ $name != "$fuzzer" ]] || printf %b "$input" >"$seeds/$count"
done <"$(dirname "$0")/seeds.txt"

# Older sanitizers cannot start under the wide address randomisation of newer kernels. And libFuzzer
# learns from the pointers that are compared, so a seed repeats a run only at fixed addresses.
fixed=(setarch --addr-no-randomize)
"${fixed[@]}" true 2>/dev/null || fixed=()
"${fixed[@]}" "$program" "--fuzzer=$fuzzer" -max_len=1024 -timeout=20 -malloc_limit_mb=64 \
  -reload=0 -verbosity=0 -print_funcs=0 -print_final_stats=1 \
  "-artifact_prefix=$program-$fuzzer-" "$@" "$seeds"
