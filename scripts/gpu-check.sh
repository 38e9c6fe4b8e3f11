#!/usr/bin/env bash
# `make gpu-check`. It runs with $PYTHON, which needs PyTorch. See gpu_check/__main__.py, or --help.
PYTHONPATH=$(dirname "$0") exec "${PYTHON:-python3}" -m gpu_check "$@"
