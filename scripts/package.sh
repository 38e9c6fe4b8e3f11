#!/usr/bin/env bash
# Leaves a wheel and a tarball in dist/. The wheel is for $PYTHON, and the tarball for any.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
venv=build/tools/$("$python" -c 'import sys; print(sys.implementation.cache_tag)')
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PIP_DISABLE_PIP_VERSION_CHECK=1

[[ -x $venv/bin/wheel ]] || { "$python" -m venv "$venv" && "$venv/bin/pip" install --quiet wheel==0.45.1; }
echo "Building in build/package"
# ccache has the release build's objects, if the compiler goes by the same name.
CXX=${CXX:-c++} CMAKE_ARGS="$*" "$venv/bin/pip" wheel --quiet --no-deps --wheel-dir "$work" \
  --config-settings build-dir=build/package .
"$venv/bin/wheel" unpack --dest "$work/wheel" "$work"/*.whl >/dev/null
tree=$(echo "$work"/wheel/*/muster)
"$venv/bin/python" scripts/bundle.py "$tree"

rm -rf dist/muster[-_]*
mkdir -p dist
"$venv/bin/wheel" pack --dest-dir dist "$tree/.." >/dev/null
name=$("$tree/bin/muster" --version | tr ' ' -)
tar --create --gzip --file "dist/$name-linux-$(uname -m).tar.gz" --directory "$tree" \
  --owner 0 --group 0 --sort name --transform "s,^,$name/," bin include lib libexec share
du -h dist/muster[-_]*
grep -q 'MUSTER_FOUND_CUDA:INTERNAL=ON' build/package/CMakeCache.txt ||
  echo "These have no CUDA back end, which needs a toolkit and nccl.h where they are made." >&2
