PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint tools bench clean

demo: $(VENV)/installed
	$(BIN)/elfprobe inspect examples/sample_kernels-1.0-py3-none-linux_x86_64.whl
	$(BIN)/elfprobe inspect examples/sample_kernels-1.0-py3-none-linux_x86_64.whl -k --arch sm_90

test: $(VENV)/installed
	$(BIN)/pytest -q -n auto $(PYTEST_FLAGS)

lint: $(VENV)/installed
	$(BIN)/pip install -q -e '.[lint]'
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# NVIDIA's tools, real wheels and Debian's CPython for other CPUs, which some tests need. No root.
tools: $(VENV)/installed
	$(BIN)/pip install -q -e '.[oracles]'
	$(BIN)/python tests/support/samples.py
	tests/support/foreign_python.sh arm64
	tests/support/foreign_python.sh ppc64el

# A plain install, because an editable one starts more slowly than what users get.
bench:
	$(PYTHON) -m venv build/bench-venv
	build/bench-venv/bin/pip install -q '.[bench,oracles]'
	build/bench-venv/bin/python benchmarks/run.py $(ONLY)

clean:
	rm -rf $(VENV) build dist

$(VENV)/installed: pyproject.toml CMakeLists.txt $(wildcard native/*/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e '.[test]'
	touch $@
