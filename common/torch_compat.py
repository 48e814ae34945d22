"""Refuses a PyTorch that is too old, before an import fails with a puzzle."""

import sys

import torch

# Only the first two numbers count: a vendor's 2.8.0a0 is 2.8.
if tuple(int(part) for part in torch.__version__.split(".")[:2]) < (2, 8):
    print(f"error: torch-ladder needs torch 2.8 or later, not {torch.__version__}", file=sys.stderr)
    sys.exit(2)
