#!/usr/bin/env bash
# Runs a compiler's command line with its last argument, the source, relative to the build folder.
source_file=${!#}
exec "${@:1:$#-1}" "${source_file#"$PWD"/}"
