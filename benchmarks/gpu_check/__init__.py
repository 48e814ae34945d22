"""`make gpu-check`: see docs/gpu-check.md."""
