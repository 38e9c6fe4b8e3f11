# A thin front for CMake's presets, which work without it.

TOOLS := build/tools
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=
# The simulated GPU is built against CUDA's real headers.
HAS_CUDA = grep -qs 'MUSTER_FOUND_CUDA:INTERNAL=ON' build/CMakeCache.txt

.PHONY: build demo test lint format clean
.NOTPARALLEL:

build:
	@scripts/setup.sh build
	cmake --preset release --log-level=NOTICE $(CMAKE_FLAGS)
	cmake --build --preset release --parallel $(JOBS) --target muster

demo: build
	@scripts/demo.sh build/bin

test:
	@scripts/setup.sh test
	$(call suite,release)
	@if $(HAS_CUDA); then $(call suite,sim) && $(call suite,cpu); \
	else echo "Skipped the simulated GPU's tests, which need a CUDA toolkit's headers and nccl.h."; fi
	$(TOOLS)/venv/bin/pytest

lint:
	@scripts/setup.sh lint
	@scripts/lint.sh

format:
	@scripts/setup.sh lint
	@scripts/lint.sh --fix

clean:
	rm -rf build

# Configures, builds and tests one preset.
suite = cmake --preset $(1) --log-level=NOTICE -DMUSTER_TESTS=ON $(CMAKE_FLAGS) && \
	cmake --build --preset $(1) --parallel $(JOBS) && ctest --preset $(1) --parallel 2 --progress
