# Each target does its own set-up, given Python 3.11 or later and a C compiler.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BENCH_PYTHON ?= $(shell command -v python3.14 || echo .venv-conda/bin/python)
SOURCES := pyproject.toml setup.py $(wildcard racecheck/shadow/c/* racecheck/shadow/*.c)
DEMO := $(BIN)/python -m pytest -q --race --race-include cachetools examples/lru_cache
AUDITED := $(VENV)/sqlparse-0.4.4
FUZZ_SECONDS ?= 600
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
# Without the GIL, objects can only come from mimalloc, whose debug mode fills those that are freed.
ALLOCATOR = $(shell $(BIN)/python -c 'import sys; print("mimalloc_debug" if "t" in sys.abiflags else "malloc")')
SANITIZED_PYTHON = cd build/sanitize && PYTHONPATH=$$PWD:$$PWD/tests LD_PRELOAD=$$(gcc -print-file-name=libasan.so) \
  ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=$(ALLOCATOR) $(abspath $(BIN))/python

# The tests start hundreds of processes, which would each compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-lowest test-servers lint sanitized-build sanitize fuzz bench dist clean

demo: $(VENV)/installed $(AUDITED)
	@echo "Two threads share a cachetools.LRUCache. Without a lock, the test must fail:"
	$(DEMO) -k test_without_a_lock; test $$? -eq 1
	@echo "With a lock, it must pass:"
	$(DEMO) -k test_with_a_lock --race-strict
	@echo "No test of sqlparse 0.4.4 starts a thread. An audit must find the bug in its shared lexer:"
	cd $(AUDITED) && $(abspath $(BIN))/python -m pytest -q -c pyproject.toml --cache-clear \
	  --race-audit --race-seconds=15 tests/test_keywords.py; test $$? -eq 1

$(AUDITED): | $(VENV)/installed
	$(BIN)/python -m pip download -q --no-deps --no-binary sqlparse -d $(VENV) sqlparse==0.4.4
	tar xf $@.tar.gz -C $(VENV)

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -n auto --dist loadfile $(TESTS)

# With the lowest version of each dependency, which has wheels for Python 3.11 only.
test-lowest: .venv-lowest/floors.txt
	$(MAKE) test VENV=.venv-lowest PINS="-c $< pytest-subtests"

.venv-lowest/floors.txt: pyproject.toml
	mkdir -p $(@D)
	$(PYTHON) tests/conformance/floors.py > $@

test-servers: $(VENV)/installed-servers
	tests/servers/with-servers $(BIN)/python -m pytest -q tests/servers/test_*.py

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# The sanitized extensions go into a copy, since they load only with the sanitizer's runtime.
# Stacks are not checked: greenlet copies them, guard zones and all.
sanitized-build: $(VENV)/installed
	rm -rf build/sanitize && mkdir -p build/sanitize
	cp -r racecheck models tests examples setup.py pyproject.toml README.md LICENSE build/sanitize
	$(BIN)/python -m pip install -q --upgrade setuptools
	cd build/sanitize && CFLAGS="-g $(SANITIZERS) --param asan-stack=0" LDFLAGS="$(SANITIZERS)" \
	  $(abspath $(BIN))/python setup.py -q build_ext --inplace --force

sanitize: sanitized-build
	$(SANITIZED_PYTHON) -m pytest -q --capture=sys tests/shadow tests/races tests/sync tests/instrument tests/explore

fuzz: sanitized-build
	$(SANITIZED_PYTHON) tests/conformance/fuzz.py --seconds $(FUZZ_SECONDS)

# The three peers install together only on Python 3.14 with the GIL.
bench:
	command -v $(BENCH_PYTHON) || micromamba create -y -q -p $(CURDIR)/.venv-conda -c conda-forge 'python=3.14=*_cp314' \
	  || { echo "make bench needs python3.14, or micromamba to fetch it"; exit 2; }
	$(MAKE) .venv-bench/installed VENV=.venv-bench PYTHON=$(BENCH_PYTHON)
	.venv-bench/bin/python benchmarks/race_overhead.py speed
	.venv-bench/bin/python benchmarks/race_overhead.py arrays
	.venv-bench/bin/python benchmarks/race_overhead.py peer
	.venv-bench/bin/python benchmarks/explore_speed.py
	.venv-bench/bin/python benchmarks/long_tests.py
	.venv-bench/bin/python benchmarks/first_failure.py
	.venv-bench/bin/python benchmarks/explore_shards.py
	.venv-bench/bin/python benchmarks/asyncio_peers.py

dist: $(VENV)/installed
	$(BIN)/python -m pip install -q build
	$(BIN)/python -m build

clean:
	rm -rf $(VENV) .venv-bench .venv-conda .venv-lowest build dist *.egg-info
	find racecheck -name '*.so' -delete

$(VENV)/installed: $(SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e '.[test]' $(PINS)
	touch $@

$(VENV)/installed-servers: $(VENV)/installed
	$(BIN)/python -m pip install -q -e '.[test,servers]'
	touch $@

$(VENV)/installed-lint: $(VENV)/installed
	$(BIN)/python -m pip install -q -e '.[test,lint]'
	touch $@
