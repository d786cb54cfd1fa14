# Each target sets up what it needs, in .venv. The machine needs Rust, Python 3.10+ and g++.

PYTHON ?= python3
BIN := .venv/bin
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 -c ^GPU)
REQUIREMENTS := requirements-dev.txt $(if $(filter 1,$(HAS_GPU)),requirements-gpu.txt)
SOURCES := Cargo.toml Cargo.lock pyproject.toml \
	$(shell find crates python shim -name '*.rs' -o -name '*.toml' -o -name '*.py*' -not -name '*.pyc' \
		-o -name '*.cpp' -o -name '*.h')

.PHONY: demo wheel test test-gpu lint bench torch-versions

demo: .venv/installed
	@$(BIN)/python scripts/demo.py

# The wheel and the source package. zig links against an old glibc, whatever this machine has.
wheel: .venv/ready
	$(BIN)/pip install --quiet ziglang
	PATH=$(abspath $(BIN)):$$PATH maturin build --release --locked --zig \
		--compatibility manylinux_2_28 --sdist --out build/release

test: .venv/installed
	cargo test --workspace --locked
	$(BIN)/pytest
	$(if $(filter 1,$(HAS_GPU)),$(MAKE) test-gpu)

# The GPU tests under vramp. `make test` first runs them on PyTorch's own allocator.
test-gpu: .venv/installed build/unordered
	PYTHON=$(BIN)/python scripts/test_gpu.sh

lint: .venv/installed
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

bench: .venv/installed
	cargo bench -p vramp-pool --bench pool
	$(BIN)/python bench/explain.py
	$(BIN)/python bench/watch.py
ifeq ($(HAS_GPU),1)
	PYTHON=$(BIN)/python scripts/bench_gpu.sh
else
	@echo "No GPU, so the other benchmarks are left out."
endif

torch-versions: .venv/installed
	$(BIN)/python scripts/check_torch_versions.py $(VERSIONS)

.venv/ready: $(REQUIREMENTS)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(addprefix -r ,$^)
	touch $@

.venv/installed: .venv/ready $(SOURCES)
	rm -rf dist
	$(BIN)/maturin build --quiet --release --locked --interpreter $(BIN)/python --out dist
	$(BIN)/pip install --quiet --force-reinstall --no-deps dist/*.whl
	touch $@

# A copy of vramp that ignores stream order, on which the stress test must fail.
build/unordered: .venv/ready $(SOURCES)
	rm -rf $@ $@-wheel
	$(BIN)/maturin build --quiet --release --features unordered --interpreter $(BIN)/python --out $@-wheel
	$(BIN)/pip install --quiet --no-deps --target $@ $@-wheel/*.whl
