# shellcheck shell=bash disable=SC2034 source-path=SCRIPTDIR
# Trillium's GPU part. Keep the project in $SCRATCH, because jobs must be submitted from there.
# Written from documentation, and not tried there. Copy it to mine.sh, and fill in the blanks.
# Source: github.com/mila-iqia/mila-docs, docs/technical_reference/clusters/drac/index.md
if grep -q $'\r' "${BASH_SOURCE[0]}"; then echo "This file has CRLF line ends: run dos2unix on it." >&2; return 1; fi #

LADDER_ACCOUNT=
LADDER_WHOLE_NODES=above-one # a job gets one GPU, which is a quarter of a node, or whole nodes
LADDER_GPUS_PER_NODE=4
LADDER_MEMORY_REQUEST=none # that share of the node needs no amount
LADDER_SCRATCH=${SCRATCH:-$HOME}/torch-ladder
LADDER_MODULES= # one with Python 3.11 or later: see `module avail`
LADDER_VENV=$LADDER_SCRATCH/venv

source "$(dirname "${BASH_SOURCE[0]}")/../site.sh"
