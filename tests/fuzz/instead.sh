#!/bin/sh
# Usage: instead.sh COMPILER OTHER ARGUMENT...
# CMake has one compiler for a whole build. As a target's launcher, this gives it another.
compiler=$1
shift 2
exec "$compiler" "$@"
