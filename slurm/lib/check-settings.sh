# shellcheck shell=bash
# For site.sh and slurm/submit: fails, naming the setting, if a rule's value makes no sense.

_expect() { # NAME PATTERN WORDS
    [[ -z ${!1:-} || ${!1} =~ ^($2)$ ]] && return
    echo "error: $1=${!1}${LADDER_SITE:+, in $LADDER_SITE,} must be $3" >&2
    return 1
}

_expect LADDER_GPU_REQUEST 'per-node|gres|none' "per-node, gres or none" &&
    _expect LADDER_MEMORY_REQUEST 'mem|per-cpu|none' "mem, per-cpu or none" &&
    _expect LADDER_REQUEUE 'requeue|chain|no' "requeue, chain or no" &&
    _expect LADDER_WHOLE_NODES 'yes|true|1|no|false|0|above-one' "yes, no or above-one" &&
    _expect LADDER_GPUS_PER_NODE '[1-9][0-9]*' "a whole number" &&
    _expect LADDER_CPUS_PER_GPU '[1-9][0-9]*' "a whole number" &&
    _expect LADDER_CHAIN_LENGTH '[1-9][0-9]*' "a whole number" || return 1
unset -f _expect

if [[ ${LADDER_WHOLE_NODES:-} =~ ^(yes|true|1|above-one)$ && -z ${LADDER_GPUS_PER_NODE:-} ]]; then
    echo "error: LADDER_WHOLE_NODES needs LADDER_GPUS_PER_NODE, the number of GPUs in a node" >&2
    return 1
fi
