PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-slow test-floors lint docs pins settings

run: .venv/.run
	$(BIN)/fednpg train Hopper-v5 --iterations 500

test: .venv/.dev
	$(BIN)/pytest -q -n auto -m "not slow"

# Longer training, real sites, a real Ray cluster and fresh installs. Ray needs Linux, unshare and iproute2.
test-slow: .venv/.dev
	$(BIN)/pytest -q -n 2 -m "slow and not ray"
	tests/loopback-only $(BIN)/pytest -q -m ray

# The quick tests, with every dependency at the floor that pyproject.toml gives it.
test-floors: .venv-floors/.test
	.venv-floors/bin/pytest -q -n auto -m "not slow" -W ignore

.venv-floors/.test: pyproject.toml
	$(PYTHON) -m venv --clear .venv-floors
	sed -n '/^dependencies/,$$p' pyproject.toml | grep -oE '"[^">]+>=[0-9.]+' \
		| sed -E 's/"//; s/\[.*\]//; s/>=/==/' > .venv-floors/floors.txt
	echo 'click<8.3' >> .venv-floors/floors.txt  # under a far newer one, the oldest Typer loses some help
	.venv-floors/bin/pip install -q -c .venv-floors/floors.txt -e '.[test]'
	touch $@

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mkdocs build --strict

# Serve the manual on this machine. Its search needs a server.
docs: .venv/.dev
	$(BIN)/mkdocs serve

# Write the versions in .venv to constraints.txt.
pins: .venv/.dev
	$(BIN)/pip freeze --exclude-editable > constraints.txt

settings: .venv/.run
	$(BIN)/python docs/settings.py > docs/settings.md

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	$(BIN)/pip install -q -c constraints.txt --no-deps gymnax  # it would hold Gymnasium back
	touch $@ .venv/.run
