# shellcheck shell=bash disable=SC2034,SC2154 # slurm/submit's parts share their variables
# For slurm/submit: where --requeue is forbidden, a chain of jobs continues a run.
#
# All the jobs are queued now, because some sites refuse sbatch on compute nodes. Each waits for
# the one before it to succeed. job.sh cancels the rest when the run has ended.

plan_chain() {
    local wanted=${chain_length:-${LADDER_CHAIN_LENGTH:-4}}
    whole_number --chain "$wanted"
    chain_length=1
    [[ ${LADDER_REQUEUE:-requeue} != requeue ]] || return 0
    # Any other job would do its work again in each job of the chain.
    if [[ $LADDER_REQUEUE == chain ]] && has --requeue && grep -q '^[^#]*\bresumable ' "$file"; then
        has --test-only || chain_length=$wanted
    fi
    drop --requeue
}

submit_chain() {
    local ids=() answer id kind=afterok log=%j parsable='' wait=${SBATCH_WAIT:-}
    has --parsable && parsable=1
    has --wait && wait=1
    has --array && kind=aftercorr log=%j_%a # each task waits for the one with its own index
    drop --parsable --wait
    unset SBATCH_WAIT

    for ((chain_link = 1; chain_link <= chain_length; chain_link++)); do
        if ! answer=$(run_sbatch --parsable); then
            ((chain_link > 1)) || { echo "$answer" && return 1; }
            note "The site took only $((chain_link - 1)) of the chain's $chain_length jobs."
            break
        fi
        if [[ -n $dry_run ]]; then
            echo "$answer"
            id=JOB$chain_link
        else
            id=$(grep -oE '^[0-9]+(;|$)' <<<"$answer" | tail -n 1 | tr -d ';') # some sites print a banner
            [[ -n $id ]] || refuse "sbatch gave no job id, so the chain ends here. It said: $answer"
        fi
        ids+=("$id")
        if ((chain_link == 1)); then
            chain_first=$id
            drop --begin --hold
            set_option --kill-on-invalid-dep yes
            set_option --comment "${request[--comment]:+${request[--comment]} }ladder-chain-$id"
            has --output || [[ -n ${SBATCH_OUTPUT:-} ]] || set_option --output "slurm-${log/\%j/$id}.out"
            set_option --open-mode append
        fi
        set_option --dependency "$kind:$id"
    done
    [[ -z $dry_run ]] || return 0

    if [[ -n $parsable ]]; then
        echo "$chain_first"
    else
        echo "Submitted batch job $chain_first"
        ((${#ids[@]} == 1)) || note "If it runs out of time, these continue it in turn: ${ids[*]:1}"
    fi
    [[ -z $wait ]] || await_chain "${ids[@]}"
}

# Fails if a job that started did not complete. The others were cancelled as not needed.
await_chain() {
    local id states failed=0
    for id; do
        while squeue --noheader --user "$(id -un)" --format %F | grep -qx "$id"; do sleep 5; done
        states=$(squeue --noheader --jobs "$id" --states all --format '%T %M')
        [[ $id == "$1" ]] || states=$(grep -v '^CANCELLED 0:00$' <<<"$states")
        [[ -z $states ]] || ! grep -qv '^COMPLETED' <<<"$states" || failed=1
    done
    return "$failed"
}
