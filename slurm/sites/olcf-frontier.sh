# shellcheck shell=bash disable=SC2034 source-path=SCRIPTDIR
# OLCF Frontier: nodes with eight AMD GPUs. Install with: make setup TORCH=rocm7.1
# Written from documentation, and not tried there. Copy it to mine.sh, and fill in the blanks.
# Source: github.com/olcf/olcf-user-docs, software/analytics/pytorch_frontier.rst
if grep -q $'\r' "${BASH_SOURCE[0]}"; then echo "This file has CRLF line ends: run dos2unix on it." >&2; return 1; fi #

LADDER_ACCOUNT=
LADDER_PARTITION="batch"
LADDER_WHOLE_NODES=yes
LADDER_GPUS_PER_NODE=8
LADDER_CPUS_PER_GPU=7
LADDER_MEMORY_REQUEST=none # a job has its nodes to itself
LADDER_SBATCH_OPTIONS=--network=disable_rdzv_get
LADDER_SRUN_OPTIONS="--gpus-per-task=1 --gpu-bind=closest" # so use train.sbatch, not torchrun.sbatch
LADDER_SCRATCH= # such as $MEMBERWORK/PROJECT/torch-ladder
LADDER_MODULES= # those that the source lists today, with rocm and rccl-net-plugin
LADDER_VENV=

export NCCL_SOCKET_IFNAME=hsn0,hsn1,hsn2,hsn3
export MIOPEN_USER_DB_PATH=/tmp/miopen-$UID-${SLURM_JOB_ID:-login}
export MIOPEN_CUSTOM_CACHE_DIR=$MIOPEN_USER_DB_PATH

source "$(dirname "${BASH_SOURCE[0]}")/../site.sh"
