PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install demo test check

install: $(READY)

# Without the pin, pip takes the newest torch; the project is developed and measured on this one.
$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@test "$$(uname)" != Linux || $(BIN)/python -m pip show --quiet torch 2>/dev/null || \
		echo "On Linux, torch comes with about 2.8 GB of CUDA libraries that ratelaw does not need. README.md says how to leave them out."
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/ratelaw fit data/chain-sine.csv data/chain-sine.toml --truth data/chain-sine-truth.toml --search builtin --out demo/chain-sine
	$(BIN)/ratelaw fit data/lynx-hare.csv data/lynx-hare.toml --search builtin --out demo/lynx-hare
	$(BIN)/ratelaw fit data/receptor.yaml --out demo/receptor

test: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
