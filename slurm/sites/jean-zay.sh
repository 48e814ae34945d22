# shellcheck shell=bash disable=SC2034 source-path=SCRIPTDIR
# IDRIS Jean Zay: the default partition, with four V100s per node. They need: make setup TORCH=cu126
# Written from documentation, and not tried there. Copy it to mine.sh, and fill in the blanks.
# Source: idris.fr, "GPU Partitions" and "allocation mémoire avec Slurm sur les partitions GPU"
if grep -q $'\r' "${BASH_SOURCE[0]}"; then echo "This file has CRLF line ends: run dos2unix on it." >&2; return 1; fi #

LADDER_ACCOUNT=
LADDER_CONSTRAINT=v100-32g # or v100-16g, or empty for either
LADDER_MEMORY_REQUEST=none # all three --mem options are disabled: memory comes with the cores
LADDER_GPUS_PER_NODE=4
LADDER_CPUS_PER_GPU=10
LADDER_SBATCH_OPTIONS=--hint=nomultithread
LADDER_SCRATCH=${SCRATCH:-$HOME}/torch-ladder
LADDER_MODULES= # one with Python 3.11 or later: see `module avail`
LADDER_VENV=$LADDER_SCRATCH/venv

source "$(dirname "${BASH_SOURCE[0]}")/../site.sh"
