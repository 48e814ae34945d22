# shellcheck shell=bash disable=SC2034 source-path=SCRIPTDIR
# Digital Research Alliance of Canada, but for Trillium. Install with: make setup WHEELS=site
# Written from documentation, and not tried there. Copy it to mine.sh, and fill in the blanks.
# Source: github.com/mila-iqia/mila-docs, docs/technical_reference/clusters/drac/index.md
if grep -q $'\r' "${BASH_SOURCE[0]}"; then echo "This file has CRLF line ends: run dos2unix on it." >&2; return 1; fi #

LADDER_ACCOUNT=
LADDER_GPU_TYPE= # such as h100
LADDER_GPU_REQUEST=gres
LADDER_SCRATCH=${SCRATCH:-$HOME}/torch-ladder
LADDER_STAGE=${LADDER_STAGE-${SLURM_TMPDIR:-}}
LADDER_MODULES="StdEnv/2023 python/3.12" # if pip cannot install pyarrow, look for a module with it
LADDER_VENV=$LADDER_SCRATCH/venv

source "$(dirname "${BASH_SOURCE[0]}")/../site.sh"
