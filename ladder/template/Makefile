# make setup PYTHON=python3.11 CUDA=cu126 VENV=/scratch/me/venv
PYTHON =
CUDA =
VENV = .venv

.PHONY: setup
setup:
	@./setup.sh "$(VENV)" "$(PYTHON)" "$(CUDA)"
