# shellcheck shell=bash
# Loads the site profile that LADDER_SITE names, for job.sh and for slurm/submit.

refuse() {
    echo "error: $*" >&2
    exit 2
}

# split_words TEXT: sets the array `words`. Quotes keep words together, and nothing is expanded.
split_words() {
    local word
    words=()
    [[ $1 == *[![:space:]]* ]] || return 0
    xargs true <<<"$1" 2>/dev/null || refuse "a quote is not closed in: $1"
    while IFS= read -r -d '' word; do words+=("$word"); done < <(xargs printf '%s\0' <<<"$1")
}

if [[ -n ${LADDER_SITE:-} ]]; then
    [[ -r $LADDER_SITE ]] || refuse "cannot read the site profile $LADDER_SITE on $HOSTNAME"
    if grep -q $'\r' "$LADDER_SITE"; then
        refuse "$LADDER_SITE has Windows (CRLF) line ends. Run: sed -i 's/\r\$//' $LADDER_SITE"
    fi
    # shellcheck source=/dev/null
    source "$LADDER_SITE" || refuse "the site profile $LADDER_SITE failed"
fi

# Slurm has no variable for most of srun's options, so a function adds the profile's.
split_words "${LADDER_SRUN_OPTIONS:-}"
srun_options=("${words[@]}")
if ((${#srun_options[@]})); then
    srun() { command srun "${srun_options[@]}" "$@"; }
fi
