# shellcheck shell=bash disable=SC2034 source-path=SCRIPTDIR
# CSCS Alps (Clariden): Arm nodes with four GH200s. Python comes from a container.
# Written from documentation, and not tried there. Copy it to mine.sh, and fill in the blanks.
# Source: github.com/eth-cscs/cscs-docs, docs/clusters/clariden.md and docs/software/ml/pytorch.md
if grep -q $'\r' "${BASH_SOURCE[0]}"; then echo "This file has CRLF line ends: run dos2unix on it." >&2; return 1; fi #

LADDER_ACCOUNT=
LADDER_PARTITION=normal
LADDER_WHOLE_NODES=yes
LADDER_GPUS_PER_NODE=4
LADDER_MEMORY_REQUEST=none # a job has its nodes to itself
LADDER_SCRATCH=${SCRATCH:-$HOME}/torch-ladder
# Write this file as the source shows. It names the image. It must mount the project and the
# scratch folder, and its workdir must be the project's root. Submit chapter 04's or 05's job file.
LADDER_SRUN_OPTIONS=--environment=$HOME/.edf/pytorch.toml

source "$(dirname "${BASH_SOURCE[0]}")/../site.sh"
