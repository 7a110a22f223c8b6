PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
CAN_TRAIN := .venv/can-train

# `make install WITH_UV=1` is much quicker. pip is the default, because uv does not read pip's settings, such as a mirror.
ifdef WITH_UV
INSTALL := $(BIN)/pip install --quiet uv==0.13.8 && $(BIN)/uv pip install --python $(BIN)/python
else
INSTALL := $(BIN)/pip install --no-compile
endif

.PHONY: install train test test-gpu test-slow check-release lint docs bench gpu-wheels

install: $(INSTALLED)

$(CAN_TRAIN): EXTRAS := minatar
$(INSTALLED): EXTRAS := dev,minari,minatar,minigrid,mujoco,onnx,pettingzoo,dashboard,aws,bench

$(CAN_TRAIN) $(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	# On all cores, unlike pip. Under PYTHONDONTWRITEBYTECODE, every process would otherwise compile torch anew.
	-$(BIN)/python -m compileall -qq -j 0 -x '/(tests?|testing|examples)/' .venv/lib rlpipe
	touch $(CAN_TRAIN) $@

# make train ARGS='env=minatar seed=1'
train: $(CAN_TRAIN)
	$(BIN)/rlpipe $(ARGS)

# Many tests wait for a process or a timer, so it takes three at a time to keep two cores busy.
test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

# The tests that need a GPU, on a simulated one. `make test` runs them too, as one test.
test-gpu: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python -m simulated_gpu pytest -m gpu $(ARGS)

# Faults, several nodes and outside tools: about an hour on two cores.
test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow $(ARGS)

# Hours. make check-release ARGS=--status runs nothing, and ARGS=soak runs one part.
check-release: $(INSTALLED)
	$(BIN)/python .ci/release.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python docs/make_reference.py
	$(BIN)/python docs/make_settings.py

# About 40 minutes on two cores. make bench ARGS='pong start_up' runs a part.
bench: $(INSTALLED)
	$(BIN)/python benchmarks/run.py $(ARGS)

# For benchmarks/gpu.py on a machine with no network: make gpu-wheels ARGS='--python 3.12'
gpu-wheels:
	$(PYTHON) benchmarks/gpu_wheels.py $(ARGS)
