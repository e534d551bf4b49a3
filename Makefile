PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)
# Container images often set this, and then each process compiles PyTorch's Python again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: all demo test quick-tests test-full lint bench docs shaders clean

# The install is editable. It rebuilds the kernels when their sources change, and reads bytecode but saves none.
all: $(VENV)/built
	@$(BIN)/python -m compileall -q uzaleat
	@ln -sf $(BIN)/uzaLEAT uzaLEAT

$(VENV)/built: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet meson-python meson ninja
	$(BIN)/pip install --quiet --no-build-isolation --editable .
	touch $@

$(VENV)/tested: $(VENV)/built
	$(BIN)/pip install --quiet 'setuptools>=70.1'  # odfpy comes as source, and older ones cannot build a wheel
	$(BIN)/pip install --quiet --no-compile --no-build-isolation --editable '.[test]'
	$(BIN)/pip install --quiet --no-compile --no-deps trl==1.21.0  # for its chat templates and trainers
	touch $@

demo: all
	@mkdir -p build/demo && rm -f build/demo/python.uleat
	@$(BIN)/python -c 'from pydoc_data.topics import topics; print(*dict.fromkeys(topics.values()), sep="\n")' > build/demo/python.txt
	./uzaLEAT train --data build/demo/python.txt --model build/demo/python.uleat --time 30s
	./uzaLEAT generate --model build/demo/python.uleat --prompt 'The "for" statement' --max-tokens 120

# import-linter must see the sources as plain files, not through the editable install.
lint: $(VENV)/tested
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	MESONPY_EDITABLE_SKIP=$(abspath $(wildcard build/cp*)) $(BIN)/lint-imports --no-cache

test: lint quick-tests

quick-tests: all $(VENV)/tested
	$(BIN)/pytest -q -n auto -m 'not full'

test-full: all lint
	$(BIN)/pytest -q -n auto

# Those that use public data sets read them from the folder that UZALEAT_TEST_DATA names.
BENCHMARKS ?= training tuning families gguf_tuning recipes preferences classifying embedding recurrent architectures growth decoding encoding serving cluster startup learning
bench: $(VENV)/tested
	set -e; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name; done

docs: $(VENV)/built
	$(BIN)/python -m docs.generate

shaders:
	$(PYTHON) shaders/build.py

clean:
	rm -rf $(VENV) build dist uzaLEAT
