#!/bin/bash
# sbatch appendix/horovod/train.sbatch
# For Keras: LADDER_SCRIPT=train_keras.py sbatch appendix/horovod/train.sbatch
#SBATCH --job-name=horovod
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
source "$root/appendix/activate.sh" horovod || exit 2

# mpirun reaches other nodes by one srun task each, which must get all the job's cores there.
unset SRUN_CPUS_PER_TASK SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK

mpirun -np "$SLURM_NTASKS" python "$root/appendix/horovod/${LADDER_SCRIPT:-train.py}" "$@"
