# Each target installs what it needs (see scripts/setup), and is quick the second time.
#
#   make demo        train, kill, resume and compare; ARGS go to samples/demo.py
#   make test        the C++ and Python tests, with simulated GPUs
#   make test-frameworks  the tests with Trainer, TRL, PEFT, Accelerate, DeepSpeed and hub models
#   make test-gpu    the GPU tests on this machine's GPUs
#   make test-slurm  launches under a real Slurm, torchrun and mpirun; needs root or sudo
#   make lint        formatters, linters, the type checker and the layer checks
#   make asan        the core's tests under ASan with UBSan, compiled without the unity build
#   make tsan        the core's tests under TSan
#   make fuzz        each parser under libFuzzer for FUZZ_SECONDS; FUZZERS selects some
#   make wheel       a self-contained wheel in dist/; see scripts/build-wheel
#   make setup       only .venv, with PyTorch, libckpt and the ckpt command
#   make clean       remove .venv, the build directories and the demo's output
#   make bench       every benchmark that needs no GPU; or one of these, with ARGS:
#     bench-python      saves, restores, loads and slices beside the baselines
#     bench-ranks       sharded states beside DCP, and planning for thousands of simulated ranks
#     bench-background  stalls of background saves, reuse and compression
#     bench-latency     storage that delays every call
#     bench-convert     the ckpt command beside the usual Python scripts
#     bench-zero        converting a DeepSpeed ZeRO checkpoint, beside zero_to_fp32.py
#     bench-export      exporting an FSDP2 model, beside a gather and save_pretrained
#     bench-libtorch    the C++ API beside torch::save and torch::load
#     bench-lightning   a Trainer's stall per checkpoint and its resume, beside upstream Lightning
#     bench-trainer     the same for Hugging Face's Trainer, on distilgpt2
#     bench-s3          saves and restores on a local MinIO server, beside the baselines
#     bench-gpu         saves, restores and training stalls on a GPU, beside the baselines

.PHONY: setup demo test test-frameworks test-gpu test-slurm lint sanitize asan tsan fuzz wheel clean dev-build
.PHONY: bench bench-build bench-python bench-ranks bench-background bench-latency bench-convert
.PHONY: bench-zero bench-export bench-libtorch bench-lightning bench-trainer bench-s3 bench-gpu
.NOTPARALLEL:
SHELL := bash
.SHELLFLAGS := -o pipefail -c

# One job per core, as far as each can have 1 GiB of memory.
JOBS ?= $(shell awk -v cores=$$(nproc) '/^MemAvailable/ { fit = int($$2 / 1048576); \
	print (fit < 1 ? 1 : fit < cores ? fit : cores) }' /proc/meminfo)

export PATH := $(CURDIR)/.venv/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
export CMAKE_CXX_COMPILER_LAUNCHER := ccache
# With one compiler name and relative paths, build/python and build/dev share their objects.
export CXX
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1

CONFIGURE = cmake -S . -B build/dev -G Ninja --log-level=WARNING -DCKPT_TESTS=ON -DCKPT_PYTHON=ON \
	-DPython_EXECUTABLE="$(CURDIR)/.venv/bin/python" -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
AS_ROOT = $(if $(filter 0,$(shell id -u)),,sudo) env PATH="$(PATH):/usr/sbin"
FUZZ_SECONDS ?= 60
FUZZERS ?= $(basename $(notdir $(wildcard tests/fuzz/*.cc)))
PARSERS = ckpt_formats.dir/Unity/unity_(pickle|zip|safetensors|torch|dcp|hdf5)_
TIDY = xargs -r -P $(JOBS) -I {} clang-tidy-22 --quiet {}

setup:
	@scripts/setup

demo: setup
	.venv/bin/python samples/demo.py $(ARGS)

test: dev-build
	ctest --test-dir build/dev -j 2 --output-on-failure
	.venv/bin/python -m pytest -n 2 tests --ignore tests/frameworks

test-frameworks:
	@DS_ACCELERATOR=cpu DS_BUILD_OPS=0 scripts/setup test frameworks
	.venv/bin/python -m pip install --quiet --no-deps torchtitan spmd_types torch_checkpointing
	.venv/bin/python -m pytest -n 2 tests/frameworks

test-gpu:
	@scripts/setup test
	LIBCKPT_TEST_REAL_GPUS=1 .venv/bin/python -m pytest tests/gpu

test-slurm:
	@scripts/setup test
	@PATH=$$PATH:/usr/sbin; type -P slurmctld slurmd srun munged mpirun.openmpi > /dev/null || { \
		$(AS_ROOT) apt-get -qq update; $(AS_ROOT) DEBIAN_FRONTEND=noninteractive \
		apt-get -qq -y install --no-install-recommends slurm-wlm munge openmpi-bin; }
	$(AS_ROOT) tests/slurm/run .venv/bin/python -B -m pytest -p no:cacheprovider tests/slurm

lint: dev-build
	@scripts/setup lint bench # mypy reads the benchmark's imports.
	git ls-files '*.cc' '*.h' | xargs clang-format-22 --dry-run -Werror
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy --strict bindings/python/libckpt samples tools/bench
	scripts/check-includes
	cmake --build build/dev --target ckpt_check_layers
	run-clang-tidy-22 -quiet -j $(JOBS) -p build/dev '^(?!.*(/nanobind/src/|$(PARSERS)))'
	run-clang-tidy-22 -quiet -j $(JOBS) -p build/dev -config-file libckpt/formats/pickle/.clang-tidy '$(PARSERS)'
	include=$$(tests/simgpu/run --include-dir .venv/bin/python) && \
		git ls-files 'tests/simgpu/src/*.cc' | $(TIDY) -- -std=c++23 -isystem "$$include"

sanitize: asan tsan

asan: SANITIZER = -DCKPT_UNITY_BUILD=OFF -DCMAKE_CXX_FLAGS="$(SANITIZER_FLAGS) -fsanitize=address,undefined"
tsan: SANITIZER = -DCMAKE_CXX_FLAGS="$(SANITIZER_FLAGS) -O1 -fsanitize=thread"
asan tsan: SANITIZER_FLAGS = -g1 -w -fno-sanitize-recover=all
# In a forked child, LeakSanitizer reports the memory of the parent's other threads.
asan tsan: UNSANITIZED_TESTS = Gpu|ChildForkedDuringALoop
asan tsan:
	@scripts/setup test
	cmake -S . -B build/$@ -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None -DCKPT_TESTS=ON \
		-DCKPT_LIBTORCH=OFF -DPython_EXECUTABLE="$(CURDIR)/.venv/bin/python" $(SANITIZER)
	cmake --build build/$@ --target ckpt_tests ckpt_cli
	ctest --test-dir build/$@ -j $(JOBS) -E '$(UNSANITIZED_TESTS)' --output-on-failure

# The corpus in build/fuzz grows from run to run, and a failing input is written beside it.
fuzz:
	@scripts/setup test fuzz
	cmake -S tests/fuzz -B build/fuzz -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER=clang++-22
	cmake --build build/fuzz --target $(FUZZERS)
	.venv/bin/python tests/fuzz/seeds.py build/fuzz/corpus
	for name in $(FUZZERS); do \
		mkdir -p build/fuzz/corpus/$$name && \
		build/fuzz/bin/$$name build/fuzz/corpus/$$name -artifact_prefix=build/fuzz/$$name- \
			-max_total_time=$(FUZZ_SECONDS) -max_len=16384 -timeout=25 -verbosity=0 \
			-print_funcs=0 -print_final_stats=1 || exit; \
	done

wheel:
	@scripts/setup wheel
	scripts/build-wheel $(ARGS)

bench: bench-ranks bench-background bench-latency bench-convert bench-libtorch bench-lightning bench-s3
bench: bench-trainer bench-export
	$(MAKE) bench-python ARGS="--dir runs /dev/shm"
	for ranks in 1 2 4; do \
		.venv/bin/python tools/bench/reshard.py --ranks $$ranks $$ranks --placements rows || exit; \
	done

bench-python: bench-build
	.venv/bin/python tools/bench/bench.py $(ARGS)

bench-gpu:
	@scripts/setup bench
	.venv/bin/python -m pip install --quiet -r tools/bench/gpu-requirements.txt
	.venv/bin/python tools/bench/gpu_transfer.py $(ARGS)
	.venv/bin/python tools/bench/gpu_stall.py

bench-ranks: bench-build
	.venv/bin/python tools/bench/reshard.py $(ARGS)
	build/dev/bin/scale runs/scale-$$$$

bench-latency: bench-build
	build/dev/bin/latency runs/latency-$$$$

bench-background:
	@scripts/setup bench peers
	.venv/bin/python tools/bench/background.py $(ARGS)
	.venv/bin/python tools/bench/compression.py

bench-convert:
	@scripts/setup bench
	.venv/bin/python tools/bench/convert.py $(ARGS)

bench-zero:
	@DS_ACCELERATOR=cpu DS_BUILD_OPS=0 scripts/setup bench frameworks
	.venv/bin/python tools/bench/zero.py $(ARGS)

bench-libtorch: bench-build
	cmake --build build/dev --target bin/libtorch_contenders
	.venv/bin/python tools/bench/libtorch.py $(ARGS)

bench-lightning:
	@scripts/setup bench
	.venv/bin/python tools/bench/lightning_trainer.py $(ARGS)

bench-trainer:
	@scripts/setup test
	.venv/bin/python tools/bench/trainer.py $(ARGS)

bench-export:
	@scripts/setup test
	.venv/bin/python tools/bench/export.py $(ARGS)

bench-s3:
	@scripts/setup test bench s3-baselines
	PYTHONPATH=tests .venv/bin/python tools/bench/object_storage.py $(ARGS)

clean:
	rm -rf .venv build dist runs/demo .hypothesis .mypy_cache .pytest_cache .ruff_cache

bench-build:
	@scripts/setup bench peers
	$(CONFIGURE)
	cmake --build build/dev --target bin/machine_limit bin/scale bin/latency

dev-build:
	@scripts/setup test
	$(CONFIGURE)
	cmake --build build/dev
