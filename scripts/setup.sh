#!/usr/bin/env bash
# Installs whatever is missing for `build`, `test` or `lint`, and says what that is.
# System packages come from apt. Everything else goes under build/tools.
set -euo pipefail
cd "$(dirname "$0")/.."

purpose=${1:?usage: setup.sh build|test|lint}
tools=build/tools
python_tools=(pytest==8.3.5 ruff==0.11.13)

packages=(
  ccache cmake g++ grpc-proto libabsl-dev libcli11-dev libgloo-dev libgrpc++-dev libgrpc-dev
  libhwy-dev libprotobuf-dev libspdlog-dev libsqlite3-dev libssl-dev ninja-build
  nlohmann-json3-dev pkgconf protobuf-compiler protobuf-compiler-grpc
)
if [[ $purpose != build ]]; then
  packages+=(iproute2 libboost-context-dev libgmock-dev libgtest-dev python3-venv)
fi
if [[ $purpose == lint ]]; then
  packages+=(clang-format-19 clang-tidy-19 git libclang-rt-19-dev shellcheck)
fi

install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "This system has no apt, so install its equivalents of: ${packages[*]}" >&2
    return
  fi
  local missing=() package
  for package in "${packages[@]}"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0

  local as_root=()
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "As root, run: apt-get install ${missing[*]}" >&2
      exit 1
    fi
    as_root=(sudo)
  fi
  echo "Installing: ${missing[*]}"
  # One unreachable source fails the update, though the packages may well be elsewhere.
  "${as_root[@]}" apt-get update -qq || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --yes --no-install-recommends "${missing[@]}" >/dev/null
}

install_python_tools() {
  local stamp=$tools/venv/installed
  [[ -f $stamp && $(<"$stamp") == "${python_tools[*]}" ]] && return
  echo "Installing in $tools/venv: ${python_tools[*]}"
  python3 -m venv "$tools/venv"
  "$tools/venv/bin/pip" install --quiet --disable-pip-version-check "${python_tools[@]}"
  echo "${python_tools[*]}" >"$stamp"
}

# Debian 12 has no grpcurl. Without it, the tests that use it say that they were skipped.
install_grpcurl() {
  if command -v grpcurl >/dev/null || [[ -x $tools/grpcurl/bin/grpcurl ]]; then return; fi
  command -v micromamba >/dev/null || return 0
  echo "Installing in $tools/grpcurl: grpcurl, from conda-forge"
  micromamba create --yes --quiet --prefix "$PWD/$tools/grpcurl" --channel conda-forge grpcurl
}

install_packages
if [[ $purpose != build ]]; then install_python_tools; fi
if [[ $purpose == test ]]; then install_grpcurl; fi
