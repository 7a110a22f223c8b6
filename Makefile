PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
CAN_TRAIN := .venv/can-train

.PHONY: install train test test-gpu test-slow lint docs bench gpu-wheels

install: $(INSTALLED)

$(CAN_TRAIN): EXTRAS := minatar
$(INSTALLED): EXTRAS := dev,minari,minatar,minigrid,mujoco,onnx,pettingzoo,dashboard,aws,bench

$(CAN_TRAIN) $(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[$(EXTRAS)]'
	# On all cores, unlike pip. Under PYTHONDONTWRITEBYTECODE, every process would otherwise compile torch anew.
	-$(BIN)/python -m compileall -qq -j 0 -x '/(tests?|testing|examples)/' .venv/lib rlpipe
	touch $(CAN_TRAIN) $@

# make train ARGS='env=minatar seed=1'
train: $(CAN_TRAIN)
	$(BIN)/rlpipe $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

# The tests that need a GPU, on a simulated one. `make test` runs them too, as one test.
test-gpu: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python -m simulated_gpu pytest -m gpu $(ARGS)

# Faults, several nodes and outside tools: about an hour on two cores.
test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow $(ARGS)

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
