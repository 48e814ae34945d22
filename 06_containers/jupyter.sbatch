#!/bin/bash
# JupyterLab on a compute node. The job's log says how to connect; scancel ends it.
#   sbatch 06_containers/jupyter.sbatch               with your venv: make setup EXTRAS=tools
#   sbatch 06_containers/jupyter.sbatch --container   inside the site profile's image
#SBATCH --job-name=jupyter
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=02:00:00

for root in . ..; do [[ -f $root/slurm/job.sh ]] && break; done
source "$root/slurm/job.sh" || {
    echo "Submit from the project's root or this folder. If you copied this file alone," \
        "start a project with 'ladder new', or copy a chapter's minimal.sbatch instead." >&2
    exit 2
}

launch=(srun shielded)
if [[ ${1:-} == --container ]]; then
    shift
    source "$root/06_containers/container.sh"
    export JUPYTER_DATA_DIR=$LADDER_RUNS/.jupyter/data # the home folder is not mounted
    choose_launch
elif ! python -c 'import jupyterlab' 2>/dev/null; then
    refuse "JupyterLab is not installed. On the login node: make setup EXTRAS=tools"
fi

# Whoever has the token can act as you. Others can read logs and command lines, so it is in neither.
mkdir -p "$LADDER_RUNS" && private=$(mktemp -d "$LADDER_RUNS/.jupyter-XXXXXX") || exit 2
trap 'rm -rf "$private"' EXIT
od -An -N24 -tx1 /dev/urandom | tr -d ' \n' >"$private/token"
export JUPYTER_TOKEN_FILE=$private/token JUPYTER_RUNTIME_DIR=$private IPYTHONDIR=$private/ipython
export JUPYTER_CONFIG_DIR=${JUPYTER_CONFIG_DIR:-$LADDER_RUNS/.jupyter}

port=$MASTER_PORT # a free one, found by job.sh
unset MASTER_PORT
read -r address _ < <(getent ahostsv4 "$SLURMD_NODENAME" | grep -v '^127\.' || hostname -I)
echo "On your own computer, run:  ssh -N -L $port:$SLURMD_NODENAME:$port $(id -un)@${LADDER_LOGIN:-$SLURM_SUBMIT_HOST}"
echo "Then open http://localhost:$port and give it the token:  cat ${JUPYTER_TOKEN_FILE@Q}"
resumable "${launch[@]}" python -m jupyterlab --no-browser --allow-root \
    --ip="$address" --port="$port" --ServerApp.port_retries=0 "$@"
