#!/bin/bash
# sbatch 04_ddp/mpirun.sbatch --data cifar10
# Needs Open MPI: add its module to LADDER_MODULES in your site profile.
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

# mpirun reaches other nodes by one srun task each, which must get all the job's cores there.
unset SRUN_CPUS_PER_TASK SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK

# MPI only starts the ranks. The gradients still travel by NCCL.
# Left to itself it binds a rank to one core, which its loader's workers would have to share.
resumable mpirun -np "$SLURM_NTASKS" --bind-to none shielded python "$root/04_ddp/train.py" "$@"
