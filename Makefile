# Every target sets up .venv/ and builds what it needs.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
BUILD := build/dev
export PATH := $(VENV)/bin:$(PATH)
INSTALL := uv pip install --quiet --compile-bytecode --python $(VENV)/bin/python

CXX_FILES = $(shell find include src bindings tests examples -name '*.cpp' -o -name '*.h')

.PHONY: build demo test test-full bench lint format clean cpp-tests

$(VENV)/ready: requirements-dev.txt requirements-torchrec.txt
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet uv
	$(INSTALL) -r requirements-dev.txt
	$(INSTALL) --no-deps -r requirements-torchrec.txt
	touch $@

build: $(VENV)/ready
	$(INSTALL) --no-build-isolation --no-deps --reinstall --editable . -C build-dir=$(BUILD)

demo: build
	$(VENV)/bin/python examples/train_recommender.py $(RATINGS)

bench: build
	$(VENV)/bin/opsmith bench

cpp-tests: build
	$(VENV)/bin/cmake -S . -B $(BUILD) -DOPSMITH_BUILD_TESTS=ON --log-level=WARNING
	$(VENV)/bin/cmake --build $(BUILD)

test: cpp-tests
	$(VENV)/bin/ctest --test-dir $(BUILD) --output-on-failure --parallel 2
	$(VENV)/bin/pytest -q $(PYTEST_ARGS)

clean:
	rm -rf build dist
