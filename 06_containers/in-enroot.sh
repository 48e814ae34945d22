#!/bin/bash
# in-enroot.sh COMMAND...: one task of a job, inside Enroot. container.sh has set the variables.
set -eu

# Unpack the image once on each node, into the folder that `shielded` removes afterwards.
export ENROOT_DATA_PATH=$LADDER_NODE_DIR/enroot
if [[ $(stat --file-system --format %T "$LADDER_NODE_DIR") == tmpfs ]]; then
    # There, 20 GB of files would count as the job's memory. The job's shared folder goes too.
    ENROOT_DATA_PATH=$LADDER_JOB_DIR/enroot-$(uname -n)
    [[ ${SLURM_PROCID:-0} != 0 ]] || echo "${LADDER_NODE_DIR%/*} is in memory, so the image is unpacked" \
        "on the shared disk. Set LADDER_STAGE to a disk of the node's, if it has one."
fi
export ENROOT_RUNTIME_PATH=$LADDER_NODE_DIR/enroot-run
export ENROOT_MOUNT_HOME=no
(
    flock 9
    [[ -d $ENROOT_DATA_PATH/job ]] || enroot create --name job "$LADDER_IMAGE" >/dev/null
) 9>"$LADDER_NODE_DIR/enroot.lock"

options=()
IFS=, read -ra binds <<<"$LADDER_BINDS"
for bind in "${binds[@]}"; do options+=(--mount "${bind// /\\040}"); done # a space, as fstab has it
for name in $(compgen -e | grep -E "$LADDER_VARIABLES"); do options+=(--env "$name"); done

exec enroot start "${options[@]}" job env -C "$PWD" "$@"
