#!/bin/bash
# sbatch 01_intro/train.sbatch --data cifar10
#SBATCH --job-name=01_intro
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --time=00:10:00

for root in . ..; do [[ -f $root/slurm/job.sh ]] && break; done
source "$root/slurm/job.sh" || {
    echo "Submit from the project's root or this folder. If you copied this file alone," \
        "start a project with 'ladder new', or copy a chapter's minimal.sbatch instead." >&2
    exit 2
}

srun python "$root/01_intro/train.py" "$@"
