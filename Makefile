PYTHON ?= $(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
UV := $(or $(shell command -v uv),.uv/bin/uv)
SCENES := runs/generated-scenes/data

.PHONY: install demo test lint lock

install: $(VENV)/.installed

# uv finds or downloads the project's Python, so any python3 can install uv.
.uv/bin/uv:
	python3 -m venv .uv
	.uv/bin/python -m pip install --quiet uv

$(VENV)/.installed: pyproject.toml requirements.lock .python-version | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(VENV)
	$(UV) pip install --quiet --python $(VENV) --requirements requirements.lock --editable .
	touch $@

demo: install
ifdef DATA
	$(BIN)/wsod run "$$DATA"
else
	$(BIN)/python -m wsod.data.scenes $(SCENES)
	$(BIN)/wsod run $(SCENES) --out runs/generated-scenes
endif

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Unlike uv.lock, this format holds no index URL, so it installs from any mirror.
lock: | $(UV)
	$(UV) pip compile --quiet --upgrade --universal --generate-hashes --no-annotate --all-extras \
		--python $(PYTHON) --group dev --custom-compile-command "make lock" \
		--output-file requirements.lock pyproject.toml
