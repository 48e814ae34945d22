#!/bin/bash
#SBATCH --job-name=04_ddp
#SBATCH --nodes=2
#SBATCH --gpus-per-node=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=00:10:00

# A job starts with the variables of the shell that submitted it, so an active venv stays active.
# If your cluster does not pass them on, load your modules and activate your venv here.

export PYTHONUNBUFFERED=1 # Write each printed line to the log at once.

# A job starts in the folder where you typed sbatch: the script's own, or the book's root.
script=minimal.py
[[ -f $script ]] || script=04_ddp/minimal.py

# srun starts one task per GPU. If one of them fails, it ends the others, which would wait for it.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" python "$script" "$@"
