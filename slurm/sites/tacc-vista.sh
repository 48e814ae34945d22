# shellcheck shell=bash disable=SC2034 source-path=SCRIPTDIR
# TACC Vista: Arm nodes with one GH200 each.
# Written from documentation, and not tried there. Copy it to mine.sh, and fill in the blanks.
# Source: github.com/TACC/TACC-Docs, docs/hpc/vista.md
if grep -q $'\r' "${BASH_SOURCE[0]}"; then echo "This file has CRLF line ends: run dos2unix on it." >&2; return 1; fi #

LADDER_ACCOUNT=
LADDER_PARTITION=gh
LADDER_GPU_REQUEST=none    # --gres and --gpus-per-task are rejected
LADDER_MEMORY_REQUEST=none # a job has its nodes to itself
LADDER_WHOLE_NODES=yes
LADDER_GPUS_PER_NODE=1
LADDER_CPUS_PER_GPU=72
LADDER_REQUEUE=chain # the guide continues long runs by --dependency
LADDER_SCRATCH=${SCRATCH:-$HOME}/torch-ladder
LADDER_MODULES= # one with Python 3.11 or later: see `module avail`
LADDER_VENV=$LADDER_SCRATCH/venv

source "$(dirname "${BASH_SOURCE[0]}")/../site.sh"
