BIN := .venv/bin
# scripts/install.sh reads PYTHON and TORCH_INDEX_URL, from the environment or from make's arguments.

.PHONY: demo test install lint bench stubs constraints

demo: .venv/product
	$(BIN)/owlbench demo --out tour

test: .venv/test
	$(BIN)/pytest --numprocesses 2

install: .venv/dev

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev
	$(BIN)/python -m benchmarks

stubs:
	scripts/stubs.sh

# Pins what is installed, less torch's local version (+cpu) and CUDA libraries, which depend on its build.
constraints: .venv/dev
	$(BIN)/python -m pip freeze --exclude-editable | sed -E 's/\+.*//; /^(nvidia-|cuda-|triton=)/d' > constraints.txt

# `make demo` needs only the product, so each target installs just its own extra.
.venv/product: pyproject.toml constraints.txt .python-version
	scripts/install.sh
	touch $@

.venv/test .venv/dev: pyproject.toml constraints.txt .python-version
	scripts/install.sh "[$(@F)]"
	touch $@ .venv/product .venv/test
