# Everything goes into .venv and build/. Needs a C++20 compiler, make and Python 3.10 or newer.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# CUTLASS is needed for its headers alone. In the environment itself, pip would report its missing dependencies.
export CUTLASS_ROOT ?= $(CURDIR)/.venv/headers
export CUDA_PACKAGES := $(CURDIR)/.venv/cuda
JOBS := $(shell getconf _NPROCESSORS_ONLN)
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
CXX_SOURCES = $(shell find include src bindings tests/cpp examples -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
CONFIGURE := $(BIN)/cmake -G Ninja --log-level=WARNING -DSTRETTO_TESTS=ON -DSTRETTO_WERROR=ON
ARM := --toolchain cmake/aarch64-linux-gnu.cmake

.PHONY: build cuda-packages dist demo test test-commands test-devices test-gpu gpu-kit test-ep test-portable test-arm test-cross test-asan test-tsan \
    test-docs test-serve test-install test-full build-arm build-asan build-tsan lint lint-python lint-cpp format clean

# Installs the package in editable form; after a change to the C++, it rebuilds what is needed.
EXTRAS = diffusers
CXX_TESTS = OFF
PORTABLE = OFF
SETTINGS = -Cbuild-dir=build/python -Ccmake.define.STRETTO_TESTS=$(CXX_TESTS) -Ccmake.define.STRETTO_PORTABLE=$(PORTABLE)
build: cuda-packages
	$(PIP) --no-build-isolation --editable '.[$(EXTRAS)]' $(SETTINGS)

.venv/.tools: constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --upgrade pip cmake ninja nanobind scikit-build-core setuptools-scm
	$(PIP) --no-deps --upgrade --target .venv/headers nvidia-cutlass
	touch $@

# PyTorch brings cuDNN's headers, but in a fresh environment it comes only after the build.
cuda-packages: .venv/.tools
	@set -f; needed=$$($(BIN)/python scripts/cuda_packages.py); \
	    [ -z "$$needed" ] || $(PIP) --upgrade --target $(CUDA_PACKAGES) $$needed

# The source distribution and a wheel, in dist/. The libraries that the wheel leaves out are PyTorch's.
PYTORCHS = libgomp.so.1 'libcudart.so.*' 'libcublasLt.so.*' 'libcudnn.so.*'
dist: cuda-packages
	$(PIP) build auditwheel patchelf
	rm -rf dist build/wheel
	$(BIN)/python -m build --no-isolation --skip-dependency-check --sdist --outdir dist
	$(BIN)/python -m build --no-isolation --skip-dependency-check --wheel --outdir build/wheel $(SETTINGS)
	$(BIN)/auditwheel repair --wheel-dir dist $(addprefix --exclude ,$(PYTORCHS)) build/wheel/*.whl

demo: build
	$(BIN)/python -m stretto.cli.demo $(if $(MODEL),--model "$$MODEL")

test test-commands test-devices test-gpu test-ep test-docs test-serve test-install lint-python format test-full: EXTRAS = dev
test test-commands test-devices test-ep test-docs test-serve test-install test-full: CXX_TESTS = ON
COMMAND_TESTS = $(addprefix tests/python/,bench cli generation loading scripts server test_examples.py test_ray.py)
test: build
	$(BIN)/ctest --test-dir build/python --output-on-failure --parallel $(JOBS)
	$(BIN)/pytest -q $(addprefix --ignore ,$(COMMAND_TESTS))

test-commands: build
	$(BIN)/pytest -q $(COMMAND_TESTS)

# On a pretend accelerator, and with CUDA against the emulation and the stand-ins.
DEVICE_TESTS = $(BIN)/pytest -q tests/python/devices
test-devices: build
	$(DEVICE_TESTS) -m 'device and not slow'

# The same tests on a real NVIDIA GPU.
test-gpu: export WITH_CUDA = 1
test-gpu: build
	$(BIN)/stretto doctor --check
	$(DEVICE_TESTS) -m device --gpu

# Packs all that a GPU machine without a network needs, into build/gpu-kit.
gpu-kit: build
	$(BIN)/python scripts/gpu_kit.py

# Pretend hosts need root.
test-ep: build
	$(BIN)/pytest -q -m ep -rs

# The variant for macOS and Windows. Only two files differ, so it borrows build/python and then restores it.
REBUILD = $(MAKE) --no-print-directory build EXTRAS=dev CXX_TESTS=ON
PORTABLE_TESTS = $(addprefix tests/python/,platforms attention test_api.py test_ops.py test_other_systems.py test_topology.py)
test-portable:
	$(REBUILD) PORTABLE=ON
	$(BIN)/python -c 'from stretto import _core; assert _core.is_portable() and not _core.openmp_runtime()' && \
	$(BIN)/ctest --test-dir build/python --output-on-failure --parallel $(JOBS) -R kernels && \
	$(BIN)/pytest -q $(PORTABLE_TESTS); status=$$?; $(REBUILD) && exit $$status

# Needs aarch64-linux-gnu-g++ and qemu-aarch64.
build-arm: .venv/.tools
	$(CONFIGURE) -B build/arm $(ARM)
	$(BIN)/cmake --build build/arm

test-arm: build-arm
	$(BIN)/ctest --test-dir build/arm --output-on-failure --parallel $(JOBS)

# Cross-compiles for Windows and macOS, and runs the C++ tests of Windows, which needs Wine.
ZIG = -DZIG=$$($(BIN)/python -c 'import ziglang; print(ziglang.__path__[0])')/zig --toolchain cmake/zig.cmake
CROSS = $(CONFIGURE) $(ZIG) -DSTRETTO_PCH=OFF -DSTRETTO_WERROR=OFF
test-cross: .venv/.tools
	$(PIP) ziglang
	$(CROSS) -B build/macos -DZIG_TARGET=aarch64-macos -DSTRETTO_TESTS=OFF
	$(BIN)/cmake --build build/macos
	$(BIN)/python -m ziglang c++ -target aarch64-macos -std=c++20 -O2 -Iinclude examples/cpp/graph.cpp \
	    build/macos/libstretto.a -o build/macos/graph
	$(CROSS) -B build/windows -DZIG_TARGET=x86_64-windows-gnu -DCMAKE_CXX_FLAGS=-g0 \
	    -DCMAKE_EXE_LINKER_FLAGS=-fsanitize=undefined  # which Zig adds to the tests' -Og
	$(BIN)/cmake --build build/windows
	WINEPREFIX=$(CURDIR)/build/wine WINEDEBUG=-all $(BIN)/ctest --test-dir build/windows --output-on-failure

# Need Clang with its runtimes.
build-asan build-tsan: build-%: .venv/.tools
	$(BIN)/cmake --preset $* --log-level=WARNING
	$(BIN)/cmake --build --preset $*

# The sanitizers need their addresses fixed on kernels that randomise them widely.
test-asan test-tsan: test-%: build-%
	setarch -R $(BIN)/ctest --preset $* --parallel $(JOBS)

test-docs: build
	$(BIN)/pytest -q -m docs

# Needs chromium.
test-serve: build
	$(BIN)/pytest -q -m serve tests/python/server

# The wheel in a fresh environment, and the C++ package. Needs qemu-x86_64.
test-install: build dist
	$(BIN)/pytest -q tests/install

# Adds full-size models, pretrained ones, which it downloads, and the ends of the supported versions.
test-full: test test-commands test-devices test-ep test-docs test-serve test-install test-portable test-arm test-cross test-asan test-tsan
	$(BIN)/pytest -q -m slow tests/install
	$(BIN)/pytest -q -m 'slow and not device'
	$(DEVICE_TESTS) -m 'device and slow'

lint: lint-python lint-cpp

lint-python: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Needs clang-format, clang-tidy 22, which is three times as quick as 14, Clang's omp.h and the cross compiler.
TIDY = run-clang-tidy-22 -quiet -j $(JOBS) -extra-arg=-Wno-unknown-warning-option -extra-arg=-Wno-deprecated-declarations \
    -extra-arg=-idirafter$(shell clang -print-resource-dir)/include
lint-cpp: cuda-packages
	clang-format --dry-run --Werror $(CXX_SOURCES)
	$(CONFIGURE) -B build/tidy -DSTRETTO_PCH=OFF -DSTRETTO_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python
	$(TIDY) -p build/tidy '^$(CURDIR)/(src|bindings|tests)/'
	clang-tidy-22 --quiet examples/cpp/*.cpp -- -std=c++20 -Iinclude
	$(CONFIGURE) -B build/tidy-arm -DSTRETTO_PCH=OFF $(ARM)
	$(TIDY) -p build/tidy-arm '/target.cpp$$'

format: build
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	clang-format -i $(CXX_SOURCES)

clean:
	rm -rf build
