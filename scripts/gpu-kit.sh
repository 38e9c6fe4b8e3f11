#!/usr/bin/env bash
# Fills a folder with the sources and headers that gpu-check.sh needs beyond CMake, a compiler, CUDA
# and NCCL. Run it on a Debian machine with a network, and copy the folder with the checkout.
set -euo pipefail
cd "$(dirname "$0")/.."

kit=$(realpath -m "${1:?usage: gpu-kit.sh FOLDER}")
nccl_ep=${NCCL_EP_HOME:-build/tools/nccl-extensions/nccl/ep}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The system's own sources as deb-src, in lists of our own, so that apt's state stays as it is.
mkdir -p "$work/lists/partial"
# shellcheck disable=SC2016
apt-get indextargets --no-release-info --format 'deb-src $(REPO_URI) $(RELEASE) main' 'Component: main' |
  sort -u >"$work/sources.list"
apt=(apt-get -qq -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=-
  -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work" -o APT::Sandbox::User=root)
"${apt[@]}" update || true # One unreachable source fails it.
(cd "$work" && "${apt[@]}" source --download-only benchmark googletest >/dev/null)

for package in benchmark googletest; do
  mkdir -p "$kit/$package"
  tar --extract --file "$work/$package"_*.orig.tar.?z --strip-components 1 --no-same-owner \
    --directory "$kit/$package"
done
mkdir -p "$kit/nccl_ep"
cp -r "$nccl_ep/include" "$kit/nccl_ep"
echo "The kit is in $kit ($(du -sh "$kit" | cut -f1))."
