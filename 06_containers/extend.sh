#!/bin/bash
# Run inside an image, this adds what the llm workload and timm's models need.
#
# NVIDIA's torch has a version like 2.8.0a0+nv, which pip may swap for PyPI's on some package's
# whim, and the reason to use the image goes with it. Pinned, it stays, or the build fails.
set -eu
pins=$(mktemp)
python -m pip list --format=freeze | grep -iE '^(torch|pytorch|triton|nvidia|numpy=)' >"$pins"
python -m pip install --no-cache-dir --constraint "$pins" "transformers>=5" "peft>=0.18" datasets "timm>=1.0"
rm "$pins"
