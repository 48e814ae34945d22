#!/bin/bash
# sbatch appendix/lightning/train.sbatch
#SBATCH --job-name=lightning
#SBATCH --nodes=2
#SBATCH --gpus-per-node=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --mem=32G
#SBATCH --time=00:20:00

for root in . ../..; do [[ -f $root/slurm/job.sh ]] && break; done
source "$root/slurm/job.sh" || {
    echo "Submit from the project's root or this folder. If you copied this file alone," \
        "start a project with 'ladder new', or copy a chapter's minimal.sbatch instead." >&2
    exit 2
}
source "$root/appendix/activate.sh" lightning || exit 2

# Lightning finds its rank in Slurm's variables, and wants one task for each GPU.
srun python "$root/appendix/lightning/train.py" "$@"
