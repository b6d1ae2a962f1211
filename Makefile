# In order of preference: OpenCC has no wheel for 3.15, where pip has to compile it.
PYTHON_VERSIONS := 3.14 3.15 3.16
PYTHON ?= $(shell deploy/find-python.sh $(PYTHON_VERSIONS))
IS_SUPPORTED := -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null
BIN := .venv/bin
QUICK_MARKERS := not integration and not slow

.PHONY: demo test test-quick lint hooks

demo: .venv/.base
	$(BIN)/mailfilter demo

# Many tests wait for a server, so four processes are faster even on two cores.
test: .venv/.test
	$(BIN)/python -m compileall -q mailfilter
	$(BIN)/pytest --numprocesses=4 --dist=worksteal

test-quick: .venv/.test
	$(BIN)/python -m compileall -q mailfilter
	$(BIN)/pytest --numprocesses=2 --dist=worksteal --quiet -m '$(QUICK_MARKERS)'

lint: .venv/.test .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

hooks: .venv/.test .venv/.lint
	$(BIN)/pre-commit install

# An existing environment is kept unless its Python is too old.
.venv/.base: pyproject.toml
	@$(BIN)/python $(IS_SUPPORTED) || { \
	    python='$(PYTHON)'; \
	    "$$python" $(IS_SUPPORTED) || { \
	        echo "mailfilter needs Python 3.14 or later, with the modules ensurepip, sqlite3, ssl and compression.zstd."; \
	        echo "Add one to PATH, or run: make PYTHON=/path/to/python3.14"; \
	        exit 1; \
	    } >&2; \
	    echo "$$python -m venv --clear .venv"; \
	    "$$python" -m venv --clear .venv; \
	}
	@test -x $(BIN)/pip || $(BIN)/python -m ensurepip --default-pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.test .venv/.lint: .venv/.%: .venv/.base
	$(BIN)/pip install --quiet --editable '.[postgres,web]' --group $*
	touch $@
