#!/bin/bash
# sbatch 04_ddp/torchrun.sbatch --data cifar10
#SBATCH --job-name=04_ddp
#SBATCH --nodes=2
#SBATCH --gpus-per-node=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=00:20:00
# Warn 2 minutes before the limit: time to save. Then queue again, and add to the same log.
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

for root in . ..; do [[ -f $root/slurm/job.sh ]] && break; done
source "$root/slurm/job.sh" || {
    echo "Submit from the project's root or this folder. If you copied this file alone," \
        "start a project with 'ladder new', or copy a chapter's minimal.sbatch instead." >&2
    exit 2
}

# srun starts one torchrun on each node, and torchrun starts one rank for each GPU there.
# A node learns its number only from srun, so `bash -c` fills that in there.
# shellcheck disable=SC2016
resumable srun shielded bash -c 'exec torchrun --node-rank "$SLURM_NODEID" "$@"' torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$LADDER_JOB_GPUS" \
    --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" \
    "$root/04_ddp/train.py" "$@"
