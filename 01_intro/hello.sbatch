#!/bin/bash
# sbatch 01_intro/hello.sbatch
# Then try --nodes=2, --ntasks-per-node=2 or --gpus-per-node=2 before the file's name.
#SBATCH --job-name=hello
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=1
#SBATCH --mem=1G
#SBATCH --time=00:02:00

for root in . ..; do [[ -f $root/slurm/job.sh ]] && break; done
source "$root/slurm/job.sh" || {
    echo "Submit from the project's root or this folder. If you copied this file alone," \
        "start a project with 'ladder new', or copy a chapter's minimal.sbatch instead." >&2
    exit 2
}

echo "This script runs once, on $(hostname). srun runs its command once for each task:"
# shellcheck disable=SC2016 # in single quotes, so that each task fills in its own values
srun --label bash -c '
    echo "host $(hostname), rank $SLURM_PROCID of $SLURM_NTASKS," \
        "local rank $SLURM_LOCALID, GPUs ${CUDA_VISIBLE_DEVICES:-none}"
    nvidia-smi 2>/dev/null || echo "nvidia-smi finds no GPU here"'
