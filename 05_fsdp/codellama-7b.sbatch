#!/bin/bash
# First, on the login node:  ladder data --config 05_fsdp/codellama-7b.yaml
# With LoRA:  sbatch 05_fsdp/codellama-7b.sbatch
# In full:    sbatch 05_fsdp/codellama-7b.sbatch --config 05_fsdp/codellama-7b-full.yaml
# The warning leaves time for the full run's 81 GB checkpoint, at 150 MB/s.
# For a short trial, shorten it too: sbatch --time=20 --signal=B:USR1@120 ...
#SBATCH --job-name=codellama-7b
#SBATCH --nodes=1
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --mem=160G
#SBATCH --time=02:00:00
# Warn 15 minutes before the limit: time to save. Then queue again, and add to the same log.
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append

for root in . ..; do [[ -f $root/slurm/job.sh ]] && break; done
source "$root/slurm/job.sh" || {
    echo "Submit from the project's root or this folder. If you copied this file alone," \
        "start a project with 'ladder new', or copy a chapter's minimal.sbatch instead." >&2
    exit 2
}

resumable srun shielded python "$root/05_fsdp/train.py" \
    --config "$root/05_fsdp/codellama-7b.yaml" "$@"
