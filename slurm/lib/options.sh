# shellcheck shell=bash disable=SC2034,SC2154 # slurm/submit's parts share their variables
# For slurm/submit: reading sbatch's options, from a header or a command line, into one request.

declare -A request=() # each option's value, by its long name. It is empty for a switch.
declare -A typed=()   # the options that came from the command line
order=()

declare -A long_names=(
    [-A]=--account [-a]=--array [-b]=--begin [-C]=--constraint [-c]=--cpus-per-task
    [-d]=--dependency [-e]=--error [-G]=--gpus [-H]=--hold [-J]=--job-name [-N]=--nodes
    [-n]=--ntasks [-o]=--output [-p]=--partition [-q]=--qos [-t]=--time [-W]=--wait
    [--tasks-per-node]=--ntasks-per-node
)
switches='^(-[HkOQsvVW]+|--(contiguous|exclusive|get-user-env|hold|ignore-pbs|nice|no-kill|no-requeue'
switches+='|overcommit|oversubscribe|parsable|propagate|quiet|reboot|requeue|spread-job|test-only'
switches+='|use-min-nodes|verbose|version|wait|dry-run))$'
gpu_options=(--gpus-per-node --gpus --gpus-per-task)
memory_options=(--mem --mem-per-cpu --mem-per-gpu)

has() { [[ -n ${request[$1]+set} ]]; }

drop() {
    local name
    for name; do unset "request[$name]"; done
}

# set_option NAME VALUE: it also replaces any other way of asking for the same thing.
set_option() {
    case $1 in
    --mem | --mem-per-cpu | --mem-per-gpu) drop "${memory_options[@]}" ;;
    --requeue | --no-requeue) drop --requeue --no-requeue ;;
    --gpus-per-node | --gpus | --gpus-per-task) drop_gpus ;;
    --gres) [[ ,$2, != *,gpu[:,]* ]] || drop_gpus ;;
    esac
    [[ " ${order[*]} " == *" $1 "* ]] || order+=("$1")
    request[$1]=$2
}

# --gres may also ask for other things, such as a disk. Those stay.
drop_gpus() {
    drop "${gpu_options[@]}"
    request[--gres]=$(tr , '\n' <<<"${request[--gres]:-}" | grep -vE '^gpu(:|$)' | paste -sd ,)
    [[ -n ${request[--gres]} ]] || drop --gres
}

# next_option WORD...: sets `name`, `value`, and `count`, the number of words that they took.
next_option() {
    name=$1 value='' count=1
    if [[ $1 == --*=* ]]; then
        name=${1%%=*} value=${1#*=}
    elif [[ $1 =~ $switches ]]; then
        :
    elif [[ $1 == -[!-]?* ]]; then # as in -N2
        name=${1:0:2} value=${1:2}
    elif (($# > 1)) && [[ $2 != -* && $2 != *.sbatch ]]; then
        value=$2 count=2
    fi
    name=${long_names[$name]:-$name}
}

# read_options WHERE WORD...
read_options() {
    local where=$1 name value count full variable
    shift
    while (($#)); do
        [[ $1 =~ ^(--[a-zA-Z][a-zA-Z0-9_-]*(=|$)|-[a-zA-Z]) ]] ||
            refuse "$1, $where, is no option of sbatch"
        next_option "$@"
        if [[ $1 == "$name=" ]]; then # as in --constraint=, which takes back the profile's
            drop "$name"
            unset "SBATCH_$(tr 'a-z-' 'A-Z_' <<<"${name#--}")"
            shift
            continue
        fi
        shift "$count"
        # sbatch takes abbreviations. Here one would escape the reshaping.
        for full in --nodes --ntasks-per-node --cpus-per-task --gpus-per-node --mem-per-cpu --requeue; do
            [[ $full != "$name"?* || $name =~ ^--(ntasks|gpus|mem)$ ]] ||
                refuse "write $name in full, $where: perhaps $full"
        done
        if [[ $where == "in $file" ]]; then # sbatch's variables beat a header
            variable=${name#--}
            variable=SBATCH_$(tr 'a-z-' 'A-Z_' <<<"${variable/%time/timelimit}")
            [[ -z $value ]] || value=${!variable:-$value}
        fi
        [[ $where != "on the command line" ]] || typed[$name]=1
        set_option "$name" "$value"
    done
}

# Sets `file`, the `given` options before it, and the `arguments` after it.
read_command_line() {
    local name value count
    dry_run='' chain_length='' sweeps=() given=() resume_options=()
    while [[ ${1:-} == -* ]]; do
        next_option "$@"
        case $name in
        --dry-run) dry_run=1 ;;
        --chain) chain_length=${value:-nothing} ;;
        --sweep) sweeps+=("$value") ;;
        --wrap) refuse "slurm/submit takes a job file. For --wrap, use sbatch itself." ;;
        --array | --begin | --dependency | --hold | --parsable | --wait) given+=("${@:1:count}") ;;
        *) given+=("${@:1:count}") resume_options+=("${@:1:count}") ;;
        esac
        shift "$count"
    done
    (($#)) || refuse "name a job file, as in: slurm/submit 04_ddp/train.sbatch"
    file=$1 arguments=("${@:2}")
    [[ -f $file && -r $file ]] || refuse "there is no job file $file"
    if grep -q $'\r' "$file"; then
        refuse "$file has Windows (CRLF) line ends. Run: sed -i 's/\r\$//' $file"
    fi
    [[ $(head -n 1 "$file" | tr -d '\0') == '#!'*bash* ]] ||
        refuse "$file must begin with #!/bin/bash, and be saved as UTF-8 without a byte-order mark"
}

# As for sbatch, the header ends at the first line that is a command.
read_header() {
    local line
    while IFS= read -r line && [[ $line =~ ^[[:space:]]*(#|$) ]]; do
        [[ $line == '#SBATCH'[[:space:]]* ]] || continue
        # Cut at the first # that is neither quoted nor escaped.
        split_words "$(sed -E "s/^(([^#\"'\\]|\\\\.|\"[^\"]*\"|'[^']*')*)#.*/\1/" <<<"${line#'#SBATCH'}")"
        read_options "in $file" "${words[@]}"
    done <"$file"
}

# Sets the array `words` to the request, as sbatch takes it.
list_options() {
    local name
    words=()
    for name in "${order[@]}"; do
        has "$name" || continue
        if [[ -z ${request[$name]} ]]; then
            words+=("$name")
        elif [[ $name == --* ]]; then
            words+=("$name=${request[$name]}")
        else
            words+=("$name" "${request[$name]}")
        fi
    done
}
