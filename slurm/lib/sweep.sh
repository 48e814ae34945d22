# shellcheck shell=bash disable=SC2034,SC2154 # slurm/submit's parts share their variables
# For slurm/submit --sweep: a job array with a task for each combination of values.

# Sets `sweep_flags` and `sweep_names`, with an entry for each task, and `sweep_folder`.
plan_sweep() {
    ((${#sweeps[@]})) || return 0
    local sweep flag values value task flags names
    sweep_flags=('') sweep_names=('')
    for sweep in "${sweeps[@]}"; do
        [[ $sweep =~ ^(--)?([a-z][a-z0-9_-]*)=([^,]+(,[^,]+)*)$ ]] ||
            refuse "--sweep takes a flag and its values, as in lr=0.01,0.1, not '$sweep'"
        flag=${BASH_REMATCH[2]} flags=() names=()
        IFS=, read -ra values <<<"${BASH_REMATCH[3]}"
        for task in "${!sweep_flags[@]}"; do
            for value in "${values[@]}"; do
                flags+=("${sweep_flags[task]}$(quote "--$flag=$value")")
                names+=("${sweep_names[task]:+${sweep_names[task]}_}$flag-${value//[^[:alnum:].-]/_}")
            done
        done
        sweep_flags=("${flags[@]}") sweep_names=("${names[@]}")
    done
    value=$(printf '%s\n' "${sweep_names[@]}" | sort | uniq -d | head -n 1)
    [[ -z $value ]] || refuse "two tasks of the sweep would share the folder $value"

    sweep_folder=''
    for task in "${!arguments[@]}"; do
        case ${arguments[task]} in
        --out) sweep_folder=${arguments[task + 1]:-} ;;
        --out=*) sweep_folder=${arguments[task]#*=} ;;
        esac
    done
    if [[ -z $sweep_folder ]]; then
        sweep_folder=${LADDER_RUNS:-$(dirname "$here")/runs}/sweep-$(date +%Y%m%d-%H%M%S)-$$
        note "This is a new sweep. To resume it later, add: --out $(printf %q "$sweep_folder")"
    fi
    note "A sweep of ${#sweep_names[@]} run(s), each with a folder in $sweep_folder"
    local all=0-$((${#sweep_names[@]} - 1))
    has --array || set_option --array "$all"
    [[ ${request[--array]%\%*} == "$all" ]] ||
        note "Its tasks are $all, but only those in --array=${request[--array]} will run."
}

# Lines for the top of the job's script, which add this task's flags to its arguments.
# shellcheck disable=SC2016 # expanded in the job
sweep_script() {
    local task
    ((${#sweeps[@]})) || return 0
    echo 'case $SLURM_ARRAY_TASK_ID in'
    for task in "${!sweep_names[@]}"; do
        printf '%d) set -- "$@" %s--out %q ;;\n' \
            "$task" "${sweep_flags[task]}" "$sweep_folder/${sweep_names[task]}"
    done
    echo '*) echo "error: the sweep has no task $SLURM_ARRAY_TASK_ID" >&2; exit 2 ;;'
    echo 'esac'
}
