# make setup PYTHON=python3.11 CUDA=cu126 VENV=/scratch/me/venv: see docs/slurm.md.
PYTHON =
CUDA =
VENV = .venv
SHELL = bash
RUN = "$(VENV)/bin/python"
FOUND = "$(or $(PYTHON),$(shell test -f "$(VENV)/ladder-setup" && echo "$(VENV)/bin/python"),python3)"
PYTEST = $(RUN) -m pytest
IN_VENV = tour test test-slurm test-appendix test-pages test-slow pages lint bench engines-with-torch

.PHONY: setup $(IN_VENV) engines-without-torch gpu-check

setup:
	@./setup.sh "$(VENV)" "$(PYTHON)" "$(CUDA)"

$(IN_VENV): setup

tour:
	$(RUN) -m ladder tour $(if $(value DATA),--data "$$DATA")

test:
	$(PYTEST) -n 2 --dist worksteal -m "not gpu and not slow and not slurm and not appendix and not pages"

test-slurm:
	$(PYTEST) -m slurm

engines-with-torch:
	PYTHON=$(RUN) appendix/install.sh accelerate deepspeed lightning megatron tensor_parallel

# These borrow nothing from the book's venv, so they need not wait for it.
engines-without-torch:
	PYTHON=$(FOUND) appendix/install.sh horovod tensorflow
	source appendix/activate.sh tensorflow && pip install -q --no-build-isolation -r appendix/tensorflow/requirements-dali.txt

test-appendix: engines-with-torch engines-without-torch
	$(PYTEST) -m appendix

test-pages:
	$(PYTEST) -n 2 -m pages

pages:
	$(RUN) docs/refresh.py

test-slow:
	$(PYTEST) -m slow

lint:
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy common ladder benchmarks docs examples
	for folder in 0*/ $(dir $(wildcard appendix/*/train.py)); do $(RUN) -m mypy $$folder || exit 1; done

bench:
	$(RUN) -m benchmarks $(ONLY)

# Installs nothing, so that it works offline.
gpu-check: RUN = $(FOUND)
gpu-check:
	@$(RUN) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'make gpu-check needs a GPU, and torch sees none')"
	$(PYTEST) tests/test_gpu.py $$($(RUN) -c "import xdist; print('-n 6')" 2>/dev/null)
	LADDER_DEVICE=cuda $(RUN) -m ladder tour
	LADDER_DEVICE=cuda PYTHONPATH=. $(RUN) -m benchmarks.on_gpu
