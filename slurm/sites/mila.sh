# shellcheck shell=bash disable=SC2034 source-path=SCRIPTDIR
# Mila. A preempted job is killed without warning, and resumes from its last checkpoint.
# Written from documentation, and not tried there. Copy it to mine.sh, and fill in the blanks.
# Source: github.com/mila-iqia/mila-docs, docs/technical_reference/clusters/mila/partitions.md
if grep -q $'\r' "${BASH_SOURCE[0]}"; then echo "This file has CRLF line ends: run dos2unix on it." >&2; return 1; fi #

LADDER_ACCOUNT=
LADDER_PARTITION=long # main allows only 2 GPUs and 8 cores
LADDER_STAGE=${LADDER_STAGE-${SLURM_TMPDIR:-}}
LADDER_SCRATCH=${SCRATCH:-$HOME}/torch-ladder
LADDER_MODULES= # one with Python 3.11 or later: see `module avail`
LADDER_VENV=$LADDER_SCRATCH/venv

source "$(dirname "${BASH_SOURCE[0]}")/../site.sh"
