PYTHON ?= python3
BIN := .venv/bin

LOWEST := .peers/lowest
# The core tests, without those that are slow, or need an extra or timm's later test models.
CORE_TESTS := tests/test_estimator.py tests/store tests/formats tests/data tests/cli \
	tests/relevance/test_models_as_written.py tests/devices/test_libraries.py \
	-k 'not (test_demo_ or test_train_ or test_evaluate_explanations or test_ood_and_evaluate)'

.PHONY: demo test test-lowest lint docs

demo: .venv/.installed
	$(BIN)/pcx demo

test: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal

test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest -n 2 -q $(CORE_TESTS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed-dev
	$(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e ".[dev,docs]"
	touch $@ .venv/.installed

# Each dependency at the lowest version that pyproject.toml allows. These need Python 3.11.
$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install --quiet uv
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct -r pyproject.toml
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) -e . hypothesis pytest pytest-xdist
	touch $@
