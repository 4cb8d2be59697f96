PYTHON ?= python3
BIN := .venv/bin
SDK_OUT ?= sdk
TS := sdk/typescript
# A file's tests share servers and a browser, so they stay together and in order.
PYTEST := $(BIN)/pytest -n 4 --dist loadfile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-model local-model lint protos dashboard docs bench chaos

demo: .venv/.run
	$(BIN)/runtree demo

test: .venv/.dev
	$(PYTEST) -m 'not slow'

test-slow: .venv/.dev $(TS)/node_modules
	$(PYTEST) -m slow

test-model: .venv/.dev local-model
	$(BIN)/pytest tests/real_model/llama_cpp.py

local-model: .tools/llama .tools/smollm2.gguf

lint: .venv/.dev $(TS)/node_modules dashboard/node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code
	cd $(TS) && npm run --silent lint
	cd dashboard && npm run --silent lint

protos: .venv/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -I protos \
		--python_out=$(SDK_OUT) --mypy_out=quiet:$(SDK_OUT) protos/runtree/v1/*.proto
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -I protos \
		--grpc_python_out=$(SDK_OUT) --mypy_grpc_out=quiet:$(SDK_OUT) protos/runtree/v1/*_service.proto

dashboard: dashboard/node_modules
	cd dashboard && npm run --silent build

docs: .venv/.dev
	$(BIN)/python docs/generate.py

chaos: .venv/.dev
	$(BIN)/python -m tests.chaos --faults 300

bench: .venv/.bench .tools/restate
	$(BIN)/python -m benchmarks.compare

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$*]'
	touch $@

$(TS)/node_modules dashboard/node_modules: %/node_modules: %/package-lock.json
	cd $* && npm ci --no-audit --prefer-offline --loglevel=error
	touch $@

.tools/restate:
	npm install --prefix $@ --ignore-scripts --no-audit --loglevel=error @restatedev/restate-server@1.8.1

.tools/minio:
	micromamba create -q -y -p "$(CURDIR)/$@" -c conda-forge minio-server >/dev/null

.tools/llama:
	micromamba create -q -y -p "$(CURDIR)/$@" -c conda-forge 'llama.cpp=9222=cpu*' >/dev/null

.tools/smollm2.gguf: examples/local-model/convert.py examples/local-model/requirements.txt
	$(PYTHON) -m venv .tools/convert
	.tools/convert/bin/pip install --quiet -r examples/local-model/requirements.txt
	.tools/convert/bin/python $< $@.part
	mv $@.part $@

# MCP's own test tools need Node 22, which stays off everything else's PATH.
.tools/node22:
	micromamba create -q -y -p "$(CURDIR)/$@" -c conda-forge 'nodejs>=22.19,<23' >/dev/null

tests/mcp_tools/node_modules: tests/mcp_tools/package-lock.json | .tools/node22
	cd $(@D) && PATH="$(CURDIR)/.tools/node22/bin:$$PATH" npm ci --no-audit --prefer-offline --loglevel=error
	touch $@
