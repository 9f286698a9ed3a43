# Every target sets up what it needs: system packages, .venv, the compiled core and the server's jars.
# ARGS goes to pytest, as in: make test ARGS="-k writer -x"

PYTHON ?= python3
VENV := $(CURDIR)/.venv
# Debian keeps mosquitto in /usr/sbin. scripts/require.sh puts conda-forge's programs in .venv/tools.
export PATH := $(VENV)/bin:$(VENV)/tools/bin:$(VENV)/tools/sbin:$(PATH):/usr/sbin:/usr/local/sbin
RUN := .venv/bin/python -m
INSTALL := pip install --quiet --disable-pip-version-check

.PHONY: demo test test-slow chaos soak test-oldest sanitize fuzz lint format bench bench-tiny report clean java mosquitto clang
.NOTPARALLEL:

demo: .venv/base.done .venv/core.done java mosquitto
	@.venv/bin/python examples/demo.py

test: .venv/dev.done .venv/core.done .venv/jars.done java mosquitto
	$(RUN) pytest -m "not slow" $(ARGS)

test-slow: .venv/dev.done .venv/core.done .venv/jars.done java mosquitto
	$(RUN) pytest -m slow $(ARGS)
	$(RUN) pytest -m "not slow" -p tests.support.old_tree_suite $(ARGS) || test $$? = 5  # 5: ARGS chose no test

# `make test` against an installed wheel, with the oldest dependencies that we declare. They need Python 3.11.
test-oldest: .venv/dev.done .venv/jars.done java mosquitto
	$(RUN) venv .venv/oldest
	.venv/bin/python scripts/oldest_versions.py > .venv/oldest/constraints.txt
	.venv/oldest/bin/python -m $(INSTALL) --constraint .venv/oldest/constraints.txt ".[dev]"
	.venv/oldest/bin/python -m pytest -m "not slow" $(ARGS)

sanitize: .venv/dev.done .venv/jars.done java mosquitto
	scripts/sanitize.sh -m "not slow" $(ARGS)

# ARGS names targets, as in: make fuzz ARGS="frames blocks" FUZZ_SECONDS=600
FUZZ_SECONDS ?= 60
fuzz: .venv/dev.done clang
	scripts/fuzz.sh $(FUZZ_SECONDS) $(ARGS)

# SEED=2 varies the faults, and MINUTES=60 lengthens the soak.
chaos: .venv/dev.done .venv/core.done .venv/jars.done java
	$(RUN) pytest -s tests/chaos/full_run.py $(ARGS)

soak: .venv/dev.done .venv/core.done .venv/jars.done java mosquitto
	$(RUN) pytest -s tests/chaos/soak.py tests/collector/soak.py $(ARGS)

lint: .venv/dev.done
	$(RUN) ruff check
	$(RUN) ruff format --check
	.venv/bin/cython-lint ext
	$(RUN) mypy src
	.venv/bin/lint-imports --no-cache
	CPPFLAGS=-Werror .venv/bin/python setup.py --quiet build_ext --build-lib build/strict --build-temp build/strict

format: .venv/dev.done
	$(RUN) ruff check --fix-only
	$(RUN) ruff format

bench: .venv/dev.done .venv/core.done .venv/jars.done java mosquitto
	$(RUN) pytest benches -m "not slow" --benchmark-columns=median,iqr,rounds $(ARGS)

bench-tiny:
	IOTPOOL_BENCH_SIZE=tiny $(MAKE) bench

# Runs the benchmarks, then rewrites the figures of docs/performance.md and docs/benchmarks.md.
report:
	rm -f build/benchmarks.json
	$(MAKE) bench
	$(RUN) benches.report

clean:
	rm -rf .venv build dist src/*.egg-info src/iotpool/_core/*/*.so

java mosquitto clang:
	@scripts/require.sh $@

.venv/base.done: pyproject.toml
	@PYTHON="$(PYTHON)" scripts/require.sh python compiler
	@test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	@echo "Installing iotpool into .venv and compiling its core. This takes a few minutes, once."
	@$(RUN) $(INSTALL) --editable ".[server,collect]" "Cython>=3.1" "setuptools>=77"
	@touch $@ .venv/core.done

# By its name, pip finds the installed project and does not compile it again.
.venv/dev.done: .venv/base.done
	@echo "Installing the tools for development."
	@$(RUN) $(INSTALL) "iotpool[dev]"
	@touch $@

.venv/core.done: setup.py $(wildcard ext/*/*)
	.venv/bin/python setup.py --quiet build_ext --inplace
	@touch $@

.venv/jars.done: $(wildcard src/iotpool/local/pins/*)
	@echo "Fetching the servers' jars, unless they are in the cache."
	@.venv/bin/python -c "from iotpool.local import jars; [*map(jars.server_jars, jars.VERSIONS)]"
	@touch $@
