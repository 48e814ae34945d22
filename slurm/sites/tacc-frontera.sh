# shellcheck shell=bash disable=SC2034 source-path=SCRIPTDIR
# TACC Frontera: nodes with four Quadro RTX 5000s.
# Written from documentation, and not tried there. Copy it to mine.sh, and fill in the blanks.
# Source: github.com/TACC/TACC-Docs, docs/hpc/frontera.md
if grep -q $'\r' "${BASH_SOURCE[0]}"; then echo "This file has CRLF line ends: run dos2unix on it." >&2; return 1; fi #

LADDER_ACCOUNT=
LADDER_PARTITION=rtx
LADDER_GPU_REQUEST=none    # the partition brings the GPUs
LADDER_MEMORY_REQUEST=none # --mem is rejected
LADDER_WHOLE_NODES=yes
LADDER_GPUS_PER_NODE=4
LADDER_REQUEUE=chain # the guide continues long runs by --dependency
LADDER_SCRATCH=${SCRATCH:-$HOME}/torch-ladder
LADDER_MODULES= # one with Python 3.11 or later: see `module avail`
LADDER_VENV=$LADDER_SCRATCH/venv

source "$(dirname "${BASH_SOURCE[0]}")/../site.sh"
