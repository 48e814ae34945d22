#!/bin/bash
# sbatch slurm/doctor.sbatch --data cifar10
# Checks two nodes, and the network between them, before a long job depends on them.
# With --container first, it checks them from inside the site profile's image (chapter 06).
#SBATCH --job-name=doctor
#SBATCH --nodes=2
#SBATCH --gpus-per-node=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=00:05:00

for root in . ..; do [[ -f $root/slurm/job.sh ]] && break; done
source "$root/slurm/job.sh" || {
    echo "Submit from the project's root or this folder. If you copied this file alone," \
        "start a project with 'ladder new', or copy a chapter's minimal.sbatch instead." >&2
    exit 2
}

launch=(srun shielded)
if [[ ${1:-} == --container ]]; then
    shift
    for chapter in "$root/06_containers" "$root"; do [[ -f $chapter/container.sh ]] && break; done
    # shellcheck source=06_containers/container.sh
    source "$chapter/container.sh" || refuse "--container needs the files of chapter 06"
    choose_launch
fi
resumable "${launch[@]}" python -m ladder doctor "$@"
