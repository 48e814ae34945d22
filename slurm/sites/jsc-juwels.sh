# shellcheck shell=bash disable=SC2034 source-path=SCRIPTDIR
# JSC JUWELS Booster: nodes with four A100s. For JUPITER, start from slurm/draft-profile.
# Written from documentation, and not tried there. Copy it to mine.sh, and fill in the blanks.
# Source: apps.fz-juelich.de/jsc/hps/juwels/booster-overview.html, and the course
# github.com/HelmholtzAI-FZJ/2025-11-Deep-learning-in-Neuroscience
if grep -q $'\r' "${BASH_SOURCE[0]}"; then echo "This file has CRLF line ends: run dos2unix on it." >&2; return 1; fi #

LADDER_ACCOUNT=
LADDER_PARTITION= # see sinfo
LADDER_GPU_REQUEST=gres
LADDER_GPUS_PER_NODE=4
LADDER_HOST_SUFFIX=i # a node's name on InfiniBand
LADDER_SCRATCH=${SCRATCH:-$HOME}/torch-ladder
LADDER_MODULES= # one with Python 3.11 or later: see `module avail`
LADDER_VENV=$LADDER_SCRATCH/venv

source "$(dirname "${BASH_SOURCE[0]}")/../site.sh"
