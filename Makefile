PYTHON ?= python3
VENV ?= .venv
TEST_WORKERS ?= 2
export PATH := $(abspath $(VENV))/bin:$(PATH)

KERNEL_TESTS = $(addprefix tests/ops/test_,threshold.py inputs.py cross_entropy.py binary_cross_entropy.py sample_table.py positions.py)
TREE_TESTS = $(addprefix tests/estimators/test_,search.py fuzz.py)

.PHONY: demo test test-emulated test-wheel test-neon lint docs bench gpu-check

# The build tools live in the environment, so that a second build compiles only what changed.
$(VENV)/ready:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet 'pip>=26.2' scikit-build-core pybind11 cmake ninja
	touch $@

# $(call install,REQUIREMENT). Dependencies keep build isolation: some have no wheel.
define install
$(VENV)/bin/pip install --quiet --only-deps "$(1)"
$(VENV)/bin/pip install --no-deps --no-build-isolation -C build-dir=build/native --editable .
endef

demo: export FASTBDR_CUDA ?= OFF
demo: $(VENV)/ready
	$(call install,.)
	$(VENV)/bin/fastbdr demo

# One thread per worker; the tests of multithreading set their own thread counts.
test: $(VENV)/ready
	$(call install,.[test])
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest --numprocesses=$(TEST_WORKERS) --dist=loadfile

# The kernel tests under AddressSanitizer: the CUDA kernels on the emulator, then the CPU kernels.
# Needs GCC on Linux, and `make test` to have run.
sanitized_pytest = ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	FASTBDR_TEST_MODULE=$$(ls build/emulated/_native*.so) \
	$(VENV)/bin/pytest --quiet --capture=sys -m "not cuda"
test-emulated:
	cmake -S . -B build/emulated -G Ninja -DFASTBDR_CUDA=EMULATE -DCMAKE_BUILD_TYPE=Debug \
		-DPython_EXECUTABLE=$(abspath $(VENV))/bin/python
	cmake --build build/emulated
	FASTBDR_EMULATE_CUDA=1 $(sanitized_pytest) $(KERNEL_TESTS)
	$(sanitized_pytest) $(KERNEL_TESTS) $(TREE_TESTS) tests/ops/test_fuzz.py

# Builds the sdist, and from it a wheel, and uses that in a clean environment.
test-wheel: $(VENV)/ready
	$(VENV)/bin/pip install --quiet build
	rm -rf dist
	$(VENV)/bin/python -m build
	tests/install.sh dist/*.whl

test-neon: $(VENV)/ready
	tests/neon.sh --quiet $(KERNEL_TESTS) $(TREE_TESTS)

lint: $(VENV)/ready
	$(call install,.[lint])
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/python docs/check_docstrings.py
	git ls-files '*.h' '*.cpp' '*.cu' '*.cuh' ':!third_party' | xargs $(VENV)/bin/clang-format --dry-run --Werror

docs: $(VENV)/ready
	$(call install,.[docs])
	$(VENV)/bin/sphinx-build --fail-on-warning --fresh-env --quiet docs build/docs

bench: $(VENV)/ready
	$(call install,.[bench])
	$(VENV)/bin/pytest benchmarks/latency --quiet --benchmark-max-time=0.15 --benchmark-disable-gc \
		--benchmark-columns=median,iqr,rounds --benchmark-name=short

# Installs nothing: it uses the Python on the PATH, with its torch.
gpu-check:
	$(PYTHON) -m benchmarks.gpu.check
