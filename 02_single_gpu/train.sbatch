#!/bin/bash
# sbatch 02_single_gpu/train.sbatch --data cifar10
#SBATCH --job-name=02_single_gpu
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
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

# `resumable` and `shielded`, in slurm/, see the run through a time limit.
resumable srun shielded python "$root/02_single_gpu/train.py" "$@"
