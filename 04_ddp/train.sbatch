#!/bin/bash
# sbatch 04_ddp/train.sbatch --data cifar10
# Keep --ntasks-per-node equal to --gpus-per-node: one task for each GPU.
#SBATCH --job-name=04_ddp
#SBATCH --nodes=2
#SBATCH --gpus-per-node=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=4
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

# srun starts every rank, and tells each who it is in SLURM_PROCID and SLURM_LOCALID.
resumable srun shielded python "$root/04_ddp/train.py" "$@"
