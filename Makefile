# Each target makes the virtual environment, and installs what it needs, if that is missing.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := $(VENV)-oldest
# Python 3.10 if there is one, on the path or in pyenv.
OLDEST_PYTHON ?= $(shell PYENV_VERSION=3.10 python3.10 -c 'import sys; print(sys.executable)' 2>/dev/null || echo $(PYTHON))

# Tests start many interpreters, which take several times longer without cached bytecode. pip is told not to make it,
# since most of torch is never imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench sweep optimizers third-party

demo: $(VENV)/.demo
	$(BIN)/python -m examples.demo $(ARGS)

test:
	$(MAKE) -j 2 lint $(OLDEST)/.done
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)
	$(OLDEST)/bin/pytest -n 3 --dist worksteal -m oldest

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.speed $(ARGS)

sweep: $(VENV)/.dev $(OLDEST)/.done
	SWEEP_SIZE=200 $(BIN)/pytest -n 3 tests/trainer/test_sweep.py tests/trainer/saving/test_resume_sweep.py tests/trainer/epoch/test_death_sweep.py \
		tests/like_ddp/test_mixtures.py $(ARGS)
	$(BIN)/pytest -n 3 -m extra
	SWEEP_SIZE=5 $(OLDEST)/bin/pytest -n 3 -m oldest

optimizers: $(VENV)/.dev
	$(BIN)/python -m benchmarks.optimizers $(ARGS)

third-party:
	$(PYTHON) -m venv $(VENV)-third-party
	$(VENV)-third-party/bin/pip install --quiet -r tests/third_party/requirements.txt
	$(VENV)-third-party/bin/python -m pytest tests/third_party/check_*.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: requirements-demo.txt | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile -r $<
	touch $@

$(VENV)/.dev: requirements-dev.txt requirements-demo.txt | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile -r $<
	touch $@

$(OLDEST)/.done: requirements-oldest.txt
	$(OLDEST_PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --no-compile -r $<
	touch $@
