# shellcheck shell=sh disable=SC2154
# The part of the wrapper that saves and restores checkpoints.
#
# The job file sets gm_saves to `asked` or `evicted` if the job has checkpoints, and defines gm_checkpoint as it
# does gm_outputs. A checkpoint is a folder `checkpoint.N` of the attempt, with pack.tar, stdout and stderr. It
# takes that name when it is whole, and the highest N counts. One from an earlier attempt comes as an input.

gm_find_checkpoint() {
    gm_saved=
    for gm_name in "$gm_attempt"/checkpoint.*; do
        [ ! -d "$gm_name" ] || gm_saved=$gm_name
    done
}

# gm_pack_checkpoint all | gm_pack_checkpoint these NAME...
gm_pack_checkpoint() {
    cd "$gm_home" && cd "${gm_directory:-$gm_work}" || return
    if [ "$1" = all ]; then
        gm_take_from_above && gm_changes . -print0
    else
        shift
        for gm_name; do
            [ -e "./$gm_name" ] || { echo "a file in transfer_checkpoint_files was not made" >&2 && return 1; }
            [ ! -h "./$gm_name" ] || [ ! -d "./$gm_name" ] || gm_name=$gm_name/.
            printf './%s\0' "$gm_name"
        done
    fi >"$gm_run/saving/paths" || return
    true >"$gm_run/saving/pack.tar" || return
    [ ! -s "$gm_run/saving/paths" ] ||
        tar -cf "$gm_run/saving/pack.tar" --format=posix --null -T "$gm_run/saving/paths" || return
    gm_put_back_above
}

# It runs apart from the wrapper's traps, and a scheduler's signal does not cut it short.
gm_save_checkpoint() (
    trap '' HUP INT TERM USR1 USR2
    gm_plain_tools
    gm_find_checkpoint
    gm_number=${gm_saved##*.}
    rm -rf "$gm_run/saving" && mkdir "$gm_run/saving" && cd "$gm_run" && touch stdout stderr &&
        cp stdout stderr saving && gm_checkpoint gm_pack_checkpoint &&
        mv "$gm_run/saving" "$gm_attempt/checkpoint.$((${gm_number:-1000000000} + 1))" || exit
    [ -z "$gm_saved" ] || rm -rf "$gm_saved"
    exit 0
)

# After a signal that the manager did not ask for, if the program had the time to end by itself.
gm_save_on_eviction() {
    [ "$gm_saves" = evicted ] && [ -e "$gm_run/started" ] && [ -e "$gm_attempt/$gm_state" ] || return 0
    case ${gm_result%%,*} in '' | signal=9 | exit=137 | "exit=$gm_restart_code") ;; *) gm_save_checkpoint ;; esac
}

# Before the inputs are noted, so that what it holds counts as the job's own outputs.
gm_take_checkpoint() {
    [ ! -d "$gm_work/.grid-checkpoint" ] || mv "$gm_work/.grid-checkpoint" "$gm_run/restored"
}

gm_restore_checkpoint() {
    gm_find_checkpoint
    if [ -n "$gm_saved" ]; then # the scheduler has requeued us
        [ ! -s "$gm_saved/pack.tar" ] || (cd "$gm_work" && tar -xpf "$gm_saved/pack.tar") || return
    elif [ -d "$gm_run/restored" ]; then
        gm_saved=$gm_run/restored
        cp -Rpf "$gm_saved/work/." "$gm_work" && rm -rf "$gm_saved/work" || return
    else
        return 0
    fi
    gm_put_back_above || return
    if [ -n "$gm_at_gateway" ]; then # which captures the streams itself, and keeps them through a requeue
        [ "$gm_runs" != 1 ] || { cat "$gm_saved/stdout" >&3; cat "$gm_saved/stderr" >&9; } 2>/dev/null
        return 0
    fi
    for gm_name in stdout stderr; do
        [ ! -e "$gm_saved/$gm_name" ] || cat "$gm_saved/$gm_name" >"$gm_run/$gm_name" || return
    done
}
