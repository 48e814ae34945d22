#!/bin/bash
# slurm/monitor.sh JOB: a job's state, its latest metrics, and the GPUs of each of its nodes.
# Given an array's id, it shows each task. To keep it on screen: watch -n 30 slurm/monitor.sh JOB

[[ ${1:-} =~ ^[0-9_]+$ ]] || { echo "usage: $0 JOB    (squeue --me lists yours)" >&2; exit 2; }

show_metrics() {
    local log run
    log=$(sed -n 's/^ *StdOut=//p' <<<"$about")
    run=$(sed -n 's/^Run folder: //p' "$log" 2>/dev/null | tail -n 1)
    [[ $run == /* ]] || run=$(sed -n 's/^ *WorkDir=//p' <<<"$about")/$run
    if [[ -s $run/metrics.jsonl ]]; then
        printf '\n%s\n' "$run/metrics.jsonl"
        grep '"val_loss"' "$run/metrics.jsonl" | tail -n 1
        grep '"loss"' "$run/metrics.jsonl" | tail -n 3
    else
        printf '\nNo metrics yet. The log is %s\n' "$log"
    fi
}

show_gpus() {
    local id nodes
    read -r id nodes < <(squeue --jobs "$job" --noheader --format '%A %D') # an array task's own id
    printf '\nnode: GPU, busy, memory used, memory in all, power (AMD cards: as rocm-smi heads them)\n'
    # --overlap joins the job's allocation, without waiting for its tasks to give up their cores.
    # shellcheck disable=SC2016 # expanded on each node
    srun --overlap --jobid "$id" --nodes "$nodes" --ntasks "$nodes" --ntasks-per-node 1 bash -c '
        fields=index,utilization.gpu,memory.used,memory.total,power.draw
        {
            nvidia-smi --query-gpu=$fields --format=csv,noheader ||
                rocm-smi --showuse --showmeminfo vram --showpower --csv ||
                echo "no GPU answers"
        } 2>/dev/null | sed "/./!d; s/^/$SLURMD_NODENAME: /"' | sort --stable --key 1,1
}

squeue --jobs "$1" --states all --format "%.12i %.16j %.10T %.10M %.10L %R" || exit 2
tasks=$(squeue --jobs "$1" --states all --array --noheader --format '%i %T' | sort --version-sort)
while read -r -u 3 job state; do
    [[ $job != *_* || $state != PENDING ]] || continue
    about=$(scontrol show job "$job") || continue
    show_metrics
    [[ $state != RUNNING ]] || show_gpus
done 3<<<"$tasks"
