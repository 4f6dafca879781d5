# CUDA is built for this machine's cards. NTX_CUDA_ARCH=86 or =all names others; NTX_CUDA=OFF builds for none.
PYTHON ?= python3
VENV ?= .venv
NTX_CUDA ?= AUTO
NTX_CUDA_ARCH ?= native
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?
TEST_JOBS ?= 2
FUZZ_SECONDS ?= 600
FUZZERS ?=
export MODEL PROMPT
# What a run may not lack: see tests/support/needs.py. `make test` skips what NTX_TEST_NEEDS does not name.
FULL_NEEDS := avx2 browser clients emulator firewall guests hub io-uring llama-converter llama.cpp llama.cpp-1.0 mounts ray
# Where NVIDIA's driver is loaded, a GPU that does not open is a fault.
FULL_NEEDS += $(if $(wildcard /dev/nvidiactl),gpu)
GPU_NEEDS := gpu hub
# With the three files that `test-gpu` names, these launch every CUDA kernel.
OTHER_KERNELS := tests/embeddings/test_passes.py $(addprefix tests/engine/test_,mixtures.py draws.py drafting.py \
	exact_kernels.py families.py::test_tiers_change_no_bit draft_heads.py::test_head_matches_transformers_modules)
export PATH := $(abspath $(VENV))/bin:$(PATH)

PIP := $(VENV)/bin/python -m pip --disable-pip-version-check
PYTEST := $(VENV)/bin/python -m pytest
NATIVE_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
BUILD_FILES := $(NATIVE_FILES) pyproject.toml $(wildcard CMakeLists.txt cmake/*.* */CMakeLists.txt */*/CMakeLists.txt)
# The settings are in the name, so that changing one builds again.
BUILT := $(VENV)/.built-$(NTX_CUDA)-$(NTX_CUDA_ARCH)
INSTALL := $(PIP) install -q --no-build-isolation -C build-dir=build/make \
	-C cmake.define.NTX_CUDA=$(NTX_CUDA) -C cmake.define.NTX_CUDA_ARCH=$(NTX_CUDA_ARCH)
# Installs NVIDIA's compiler, if there is a card and no toolkit that can build for it.
FETCH_NVCC := wanted=$$($(VENV)/bin/python cmake/cuda_compiler.py --requirements --mode=$(NTX_CUDA) \
	--architecture=$(NTX_CUDA_ARCH)) && { [ -z "$$wanted" ] || { echo "Fetching $$wanted"; $(PIP) install -q "$$wanted"; }; }

.PHONY: run build build-tests wheel test test-guest test-gpu test-released test-full sanitize fuzz lint format clean

run: build
	$(VENV)/bin/ntx run "$$MODEL" -p "$$PROMPT" -n 128

build: $(BUILT)

build-tests: $(BUILT)-tests

wheel:
	scripts/prerequisites.sh $(PYTHON)
	PYTHON=$(PYTHON) NTX_CUDA=$(NTX_CUDA:AUTO=ON) scripts/wheel.sh

test: $(BUILT)-tests
	$(PYTEST) -m "not guest and not full" -n $(TEST_JOBS) --dist loadfile

test-guest: export NTX_TEST_NEEDS += guests hub
test-guest: $(BUILT)-tests
	$(PYTEST) -m guest

# Needs a GPU, and compute-sanitizer from the CUDA toolkit.
test-gpu: export NTX_TEST_NEEDS += $(GPU_NEEDS)
test-gpu: $(BUILT)-tests
	$(PYTEST) -m gpu
	for tool in memcheck racecheck; do \
		compute-sanitizer --tool $$tool --error-exitcode 1 $(PYTEST) -m gpu -k "not long_context" \
			tests/engine/test_kernels.py tests/engine/test_passes.py tests/engine/test_tiers.py || exit; \
	done
	compute-sanitizer --tool memcheck --error-exitcode 1 $(PYTEST) -m gpu $(OTHER_KERNELS)

test-released: $(BUILT)-tests
	scripts/test-released.sh

test-full: export NTX_TEST_NEEDS += $(FULL_NEEDS)
test-full: export NTX_FUZZ_SECONDS ?= $(FUZZ_SECONDS)
test-full: $(BUILT)-fleet sanitize fuzz test-released
	$(PYTEST)

sanitize: export NTX_TEST_NEEDS := avx2 hub
sanitize: $(BUILT)-tests
	scripts/sanitize.sh address,undefined
	scripts/sanitize.sh thread

# FUZZ_SECONDS is for each parser. FUZZERS="gguf drive" runs only those.
fuzz: $(BUILT)-tests
	$(VENV)/bin/python -m tests.fuzz --seconds $(FUZZ_SECONDS) $(FUZZERS)

lint: $(BUILT)-tests
	ruff check .
	ruff format --check .
	clang-format --dry-run -Werror $(NATIVE_FILES)
	mypy
	lint-imports --no-cache --no-logo
	ansible-lint --offline roles playbooks

format: $(BUILT)-tests
	ruff format .
	clang-format -i $(NATIVE_FILES)

clean:
	rm -rf build dist $(VENV)

# Also after a change here, so that an older environment gets a new build requirement.
$(VENV)/.created: Makefile
	scripts/prerequisites.sh $(PYTHON)
	$(PYTHON) -m venv $(VENV)
	$(PIP) install -q "pip>=23.1" scikit-build-core pybind11 "gguf>=0.19" cmake ninja
	touch $@

$(BUILT): $(VENV)/.created $(BUILD_FILES)
	@echo "Building ntx. The first time, this takes a few minutes."
	@$(FETCH_NVCC)
	$(INSTALL) -e .
	rm -f $(VENV)/.built-*
	touch $@

$(BUILT)-tests: $(VENV)/.created $(BUILD_FILES)
	@echo "Building ntx and its test tools. The first time, this takes a few minutes."
	@$(FETCH_NVCC)
	$(INSTALL) -C cmake.define.NTX_CUDA_EMULATION=ON -e ".[test,lint,bench]"
	rm -f $(VENV)/.built-*
	touch $(BUILT) $@

$(BUILT)-fleet: $(BUILT)-tests
	$(INSTALL) -C cmake.define.NTX_CUDA_EMULATION=ON -e ".[fleet]"
	touch $@
