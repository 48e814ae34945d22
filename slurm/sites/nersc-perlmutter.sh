# shellcheck shell=bash disable=SC2034 source-path=SCRIPTDIR
# NERSC Perlmutter: nodes with four A100s.
# Written from documentation, and not tried there. Copy it to mine.sh, and fill in the blanks.
# Source: NERSC's own job file in github.com/NERSC/sc25-dl-tutorial, submit_pm.sh
if grep -q $'\r' "${BASH_SOURCE[0]}"; then echo "This file has CRLF line ends: run dos2unix on it." >&2; return 1; fi #

LADDER_ACCOUNT=
LADDER_CONSTRAINT=gpu
LADDER_QOS=regular # or shared, for part of a node
LADDER_MEMORY_REQUEST=none
LADDER_GPUS_PER_NODE=4
LADDER_CPUS_PER_GPU=32
LADDER_SCRATCH=${SCRATCH:-$HOME}/torch-ladder
LADDER_MODULES= # one with Python 3.11 or later: see `module avail`
LADDER_VENV=$LADDER_SCRATCH/venv

source "$(dirname "${BASH_SOURCE[0]}")/../site.sh"
