#!/bin/bash
# sbatch appendix/deepspeed/train.sbatch --zero 3
#SBATCH --job-name=deepspeed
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

for root in . ../..; do [[ -f $root/slurm/job.sh ]] && break; done
source "$root/slurm/job.sh" || {
    echo "Submit from the project's root or this folder. If you copied this file alone," \
        "start a project with 'ladder new', or copy a chapter's minimal.sbatch instead." >&2
    exit 2
}
source "$root/appendix/activate.sh" deepspeed || exit 2

# srun starts the ranks, so DeepSpeed's own launcher, with its hostfile and ssh, is not needed.
resumable srun shielded python "$root/appendix/deepspeed/train.py" "$@"
