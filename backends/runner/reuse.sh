# shellcheck shell=sh disable=SC2154,SC2119,SC2120
# The part of the wrapper by which a batch job whose attempt has proved short goes on to like attempts.
#
#   wrapper next TAG ID ARRAY NUMBER LIKE FIRST TIDIED POSITION...
#
# TAG has just succeeded in the batch job ID, which is task NUMBER of ARRAY, and started at the time FIRST. It takes
# tickets of that array from the last one back, while the scheduler starts its tasks from the first. Then it takes
# its submission's attempts from the backlog. A task whose ticket was taken runs nothing, and so is safe to cancel.
# POSITION... are those that have been taken since they were last cancelled, at the time TIDIED.
#
# An attempt that may run so has gm_like on the second line of its job file, and then gm_short and gm_span, in seconds,
# and gm_id_variables. The wrapper's first line defines gm_cancel_tasks.
#
#   attempts/TAG/taken.ARRAY    its own task in ARRAY must not run it, even as a retry
#   ARRAY/tags                  sets the positional parameters to the array's tags
#   ARRAY/next.LIKE             a hint: the positions after this one have no such ticket
#   ARRAY/reused.NUMBER         the attempt that this task last went on to, for when it is requeued

# ARRAY is empty for a submission that went to the scheduler whole: gm_set_task ID ARRAY NUMBER
gm_set_task() {
    gm_id=$1 gm_part=$2 gm_task=$3 gm_array=${gm_self%/*}${2:+/$2}
}

# Succeeds if this batch job should look for more work. A program that names its batch job's id may need its own.
gm_may_go_on() {
    case $gm_signal$gm_warning,$gm_like,$1 in ,?*",exit=$gm_success,"*sizes=?*) ;; *) return 1 ;; esac
    [ $((gm_ended - gm_started)) -le "$gm_short" ] && [ $((gm_ended - ${gm_first:=$gm_started})) -lt "$gm_span" ] || return
    [ -s "$gm_run/asked" ] && { [ -e "$gm_array/tags" ] || [ -e "$gm_root/backlog/new/.waiting" ]; } || return
    [ -n "$gm_reused" ] ||
        [ -z "$(find "$gm_work" -type f -size -201 -exec grep -lwE "$gm_id_variables" {} + 2>/dev/null)" ]
}

gm_go_on() {
    [ $((gm_ended - ${gm_tidied:=$gm_first})) -lt 10 ] || { gm_cancel_taken; gm_tell ok waiting; gm_tidied=$gm_ended; }
    # shellcheck disable=SC2086
    cd "$gm_root" && exec sh "$gm_self" next "${gm_attempt##*/}" "$gm_id" "$gm_part" "$gm_task" "$gm_like" \
        "$gm_first" "$gm_tidied" $gm_taken
}

gm_cancel_taken() {
    # shellcheck disable=SC2086
    [ -z "$gm_taken" ] || (gm_cancel_tasks $gm_taken) </dev/null >/dev/null 2>&1
    gm_taken=
}

gm_is_like() {
    { read -r _ && read -r gm_line; } <"$gm_root/attempts/$1/job" && [ "$gm_line" = "gm_like=$gm_like" ]
} 2>/dev/null

gm_claim_reusing() {
    gm_reused=,reused=${gm_part:+$gm_part-}$gm_task
    [ -z "$gm_signal" ] && echo "$1" >"$gm_array/reused.$gm_task" && gm_claim "$1"
}

gm_claim_from_array() {
    [ -e "$gm_array/tags" ] || return
    # shellcheck source=/dev/null
    . "$gm_array/tags"
    read -r gm_position <"$gm_array/next.$gm_like" || gm_position=$#
    while [ "$gm_position" -gt 0 ]; do
        [ -z "$gm_signal" ] || return
        eval "gm_tag=\${$gm_position}"
        gm_position=$((gm_position - 1))
        { [ -e "$gm_root/attempts/$gm_tag/ticket" ] && gm_is_like "$gm_tag"; } || continue
        echo "$gm_position" >"$gm_array/next.$gm_like"
        { true >"$gm_root/attempts/$gm_tag/taken.$gm_part" && gm_claim_reusing "$gm_tag"; } || continue
        gm_taken="$gm_taken $((gm_position + 1))"
        return 0
    done
    echo 0 >"$gm_array/next.$gm_like"
    return 1
} 2>/dev/null

# The backlog hears of TAG's success only once no other job can be given the room that it leaves.
gm_claim_from_backlog() {
    if [ -n "$gm_signal" ] || [ ! -e "$gm_root/backlog/new/.waiting" ]; then
        gm_note_event ok "$1" && [ -z "$gm_signal" ] && gm_tell '' waiting
        return 1
    fi
    gm_tag=${gm_self%/*}
    gm_tag=$(sh "$gm_root/backlog/dispatch" take "${gm_tag##*/}" "$gm_like" "ok,$1" </dev/null 2>/dev/null)
    [ -n "$gm_tag" ] && gm_claim_reusing "$gm_tag"
}

# A task that the scheduler has requeued goes back to the attempt that it was running.
gm_claim_again() {
    read -r gm_tag <"$gm_array/reused.$gm_task" || return
    set -- "$gm_root/attempts/$gm_tag/claim,id=$gm_id,"*
    [ -e "$1" ] && gm_claim_reusing "$gm_tag"
} 2>/dev/null

gm_command_next() {
    gm_listen
    gm_set_task "$2" "$3" "$4"
    gm_last=$1 gm_like=$5 gm_first=$6 gm_tidied=$7
    shift 7
    gm_taken=$*
    if gm_claim_from_array; then
        gm_note_event ok "$gm_last"
    else
        gm_cancel_taken
        gm_claim_from_backlog "$gm_last" || exit 0
    fi
    gm_note_event started
    [ -z "$gm_seconds" ] || gm_seconds=$((gm_seconds > gm_started - gm_first ? gm_seconds - gm_started + gm_first : 0))
    gm_carry_out
}
