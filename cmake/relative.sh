#!/usr/bin/env bash
# Runs a compiler's command line with its paths into the build folder made relative. tools/ is left
# as it is, since the other build folders use it too.
words=()
for word; do
  if [[ $word =~ ^(-I)?"$PWD"/ && $word != *"$PWD"/tools/* ]]; then word=${word/"$PWD"\//}; fi
  words+=("$word")
done
exec "${words[@]}"
