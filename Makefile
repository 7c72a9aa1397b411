PYTHON ?= python3
COMET_PYTHON ?= python3.11
BIN := .venv/bin
ENV := .venv/.installed
COMET := .venv-comet/.installed
BENCHMARKS := $(or $(ONLY),curate identify score embedding synthesize train generate bootstrap metrics commands stages)

.PHONY: setup demo lab docs figures export lint test test-integration test-install bench bench-gpu

setup: $(ENV)

demo: $(ENV)
	$(BIN)/afrislm run demo

lab: $(ENV)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/jupyter lab $(if $(filter 0,$(shell id -u)),--allow-root)

# The site, in _site. Needs Quarto: QUARTO=.ci/quarto installs conda-forge's.
docs: $(ENV)
	$(BIN)/python docs/site/build.py

# The figures and tables of the paper's own numbers.
figures: $(ENV)
	$(BIN)/afrislm figures --published --out paper_figures

# After editing a library notebook.
export: $(ENV)
	$(BIN)/ruff format --quiet .
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

lint: $(ENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest -q -n 2 --dist worksteal
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test --n-workers 2

# Tests whose program is missing are skipped with the reason. .ci/run installs them all.
test-integration: $(ENV) $(COMET)
	$(BIN)/pytest -q -n 2 --dist worksteal -rs -m integration

# Installs from a git URL and from the wheel into a fresh virtual environment, and runs the commands there.
test-install: $(ENV)
	$(BIN)/pytest -v tests/install_check.py

# Needs the public corpora in AFRISLM_TEST_DATA. ONLY=train runs one.
bench: $(ENV) $(if $(filter score,$(BENCHMARKS)),$(COMET))
	$(if $(filter curate,$(BENCHMARKS)),$(BIN)/pip install --quiet -c constraints.txt -e '.[bench]')
	$(if $(filter curate,$(BENCHMARKS)),$(BIN)/pip install --quiet -c constraints.txt --no-deps opusfilter)
	$(if $(filter generate,$(BENCHMARKS)),PYTHON=$(BIN)/python .ci/llama)
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

# The GPU tests and the four engines beside their peers, on one GPU with 80 GB. No model is downloaded.
bench-gpu: $(ENV)
	$(BIN)/python -m benchmarks.gpu $(ONLY)

$(ENV): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# unbabel-comet needs transformers 4, and NumPy 1, whose last builds are for Python 3.12.
$(COMET): constraints-comet.txt
	$(COMET_PYTHON) -m venv .venv-comet
	.venv-comet/bin/pip install --quiet -r constraints-comet.txt
	touch $@
