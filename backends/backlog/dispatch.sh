# shellcheck shell=sh disable=SC2154,SC2086,SC2062
# Hands a backlog's attempts to the scheduler, as their turn comes. It lies in the queue's folder as
# backlog/dispatch, and is run by our jobs as they start and end, and by the helper while it is there.
#
#   dispatch node            submit what may go now
#   dispatch take NAME LIKE EVENT,TAG
#                            note the event and do the same, but print the first attempt instead, for the caller to run,
#                            if it is of that submission and has that gm_like (see runner/reuse.sh)
#   dispatch home [NAME]     the same on the login node. With NAME, have the nodes try that submission's `trial`
#   dispatch list            print where the attempts are, and what the scheduler said to their arrays
#   dispatch open TAG...     unpack the submissions of these attempts, so that their tickets can be revoked
#   dispatch drop NAME.N...  end the wait of these submissions' Nth attempts, whose tickets have been revoked
#
# Nothing here bears on whether a program runs twice. An attempt that is submitted twice has one ticket.
# The lines before this file set gm_journal to journal.awk and gm_any_count to what stands for an array's
# size. They define gm_is_busy and gm_is_unsure, which judge a file with the submit command's output.
#
#   backlog/journal          the attempts and their states
#   backlog/new/             what is yet to be added to it: `jobs.*`, `sent.*`, and empty files EVENT,TAG
#   backlog/new/.FLAG        waiting, idle, paused.BATCH or untried. They tell a wrapper whether to come here
#   backlog/packed/NAME      the headers of the attempts that are still in submissions/NAME/packed.tgz
#   backlog/most             how many of our jobs the scheduler held when it last took no more
#   submissions/NAME/        has `one` and `many`, the submit commands, and `exports`, their environment
#   submissions/NAME/pN/     one array that was made of it

cd "${0%/*}/.." || exit
gm_draft='' gm_follow_up='' gm_taker='' gm_event='' gm_misses=0

# The journal is read last. Whatever has left new/ by then is in it.
gm_read_journal() {
    set -- backlog/new/*
    [ -e "$1" ] || shift
    gm_news=$(printf '%s\n' "$@")
    gm_added=$(for gm_file; do case $gm_file in *,*) ;; *) cat "$gm_file" ;; esac; done 2>/dev/null)
    { cat backlog/journal 2>/dev/null; printf '%s\n' "$gm_added"; printf '%s\n' "$gm_news" | sed 's,.*/,,'; } |
        awk -v journal="$gm_draft" "$gm_journal"
}

gm_update_journal() {
    gm_draft=backlog/journal.new gm_plan=backlog/plan
    gm_read_journal >"$gm_plan" && mv -f "$gm_draft" backlog/journal || return
    [ -z "$gm_news" ] || printf '%s\n' "$gm_news" | xargs rm -f
    gm_flags=' '
    while read -r gm_kind gm_value _; do
        case $gm_kind in
        flag) gm_flags="$gm_flags$gm_value " && true >"backlog/new/.$gm_value" ;;
        outstanding) gm_outstanding=$gm_value ;;
        esac
    done <"$gm_plan"
    for gm_file in backlog/new/.waiting backlog/new/.idle backlog/new/.paused.*; do
        case $gm_flags in *" ${gm_file#*/.} "*) ;; *) [ ! -e "$gm_file" ] || rm -f "$gm_file" ;; esac
    done
}

# Anyone may do this, and finish what another began. Only the unpacking that gets the archive counts.
gm_unpack() {
    [ -e "backlog/packed/$1" ] || return 0
    set -- "$1" "submissions/$1/packed.tgz" "submissions/$1/open.$(uname -n).$$"
    if [ -e "$2" ] && ! { mkdir -p "$3" && tar -xzpf "$2" -C "$3" && mv "$2" "$3/"; }; then
        rm -rf "$3"
        [ ! -e "$2" ] || return 1
    fi
    for gm_file in "submissions/$1"/open.*/packed.tgz; do
        gm_file=${gm_file%/*}/attempts
        mv "$gm_file"/* attempts/ 2>/dev/null
        rmdir "$gm_file" 2>/dev/null || [ ! -e "$gm_file" ] || return 1
    done
    rm -f "backlog/packed/$1"
}

# Run a command file in a folder, as the helper would have: gm_as_helper SUBMISSION FOLDER FILE
gm_as_helper() {
    # shellcheck disable=SC2016
    env -i /bin/sh -c '. "./submissions/$0/exports" && cd "./$1" && . "./$2"' "$@" >"$2/receipt" 2>&1 </dev/null
}

# gm_submit SUBMISSION COMMAND TAG...
gm_submit() {
    gm_folder=submissions/$1 gm_name=$1 gm_command=$2 gm_part=0
    shift 2
    while [ -e "$gm_folder/p$gm_part" ]; do gm_part=$((gm_part + 1)); done
    gm_part=p$gm_part
    gm_receipt=$gm_folder/$gm_part/receipt
    mkdir "$gm_folder/$gm_part" && touch -c backlog/lock || return
    [ $# = 1 ] || echo "set -- $*" >"$gm_folder/$gm_part/tags" || return
    for gm_file in "$gm_command" part; do
        sed "s/@PART@/$gm_part/g; s/$gm_any_count/$#/g; s/@TAGS@/$*/" "$gm_folder/$gm_file" \
            >"$gm_folder/$gm_part/$gm_file" || return
    done
    mv "$gm_folder/$gm_part/part" "$gm_folder/$gm_part/script" && chmod u+x "$gm_folder/$gm_part/script" &&
        gm_as_helper "$gm_name" "$gm_folder/$gm_part" "$gm_command"
}

# Note what became of the last array: gm_record sent|refused TAG...
gm_record() {
    gm_what=$1 gm_position=0
    shift
    for gm_tag; do
        gm_position=$((gm_position + 1))
        echo "$gm_what $gm_tag $gm_part:$gm_position:$#"
    done >backlog/record && mv backlog/record "backlog/new/sent.$gm_name.$gm_part"
    gm_recorded=1
}

# Submit these attempts, in arrays of at most gm_room. A refusal halves that, and a success may double it.
# It fails when the scheduler takes no more: gm_submit_all SUBMISSION TAG...
gm_submit_all() {
    gm_name=$1 gm_before=$gm_room gm_largest=1
    shift
    gm_unpack "$gm_name" || return 0
    read -r gm_largest <"submissions/$gm_name/largest"
    while [ $# -gt 0 ]; do
        gm_size=$(($# < gm_room ? $# : gm_room)) gm_array='' gm_command=many
        gm_size=$((gm_size < gm_largest ? gm_size : gm_largest))
        [ "$gm_size" -gt 0 ] || return 1
        [ "$gm_size" -gt 1 ] || gm_command=one
        gm_left=$gm_size
        for gm_tag; do
            gm_array="$gm_array $gm_tag"
            [ $((gm_left -= 1)) -gt 0 ] || break
        done
        if gm_submit "$gm_name" "$gm_command" $gm_array; then
            gm_record sent $gm_array
            shift "$gm_size"
            gm_outstanding=$((gm_outstanding + gm_size)) gm_room=$((gm_room - gm_size))
            [ "$gm_room" -gt 0 ] || gm_room=$((gm_size * gm_growth))
            [ "$gm_outstanding" -le "${gm_most:-$gm_outstanding}" ] || echo "$gm_outstanding" >backlog/most
            continue
        fi
        if gm_is_unsure "$gm_receipt"; then # the scheduler may have it all the same, so its folder stays
            gm_refusal=unsure && return 1
        elif [ "$gm_size" -gt 1 ]; then
            gm_room=$((gm_size / 2)) gm_growth=1
        elif gm_is_busy "$gm_receipt"; then
            gm_refusal=busy gm_room=0
        else # only the login node's word counts against a request
            gm_room=$gm_before
            [ "$gm_where" = node ] || { gm_record refused "$@"; return 0; }
            set --
        fi
        rm -rf "submissions/$gm_name/${gm_part:?}"
    done
}

# Give an attempt to the batch job that called us: gm_give SUBMISSION TAG
gm_give() {
    [ "$1" = "$gm_taker" ] && gm_unpack "$1" && { read -r _ && read -r gm_line; } <"attempts/$2/job" &&
        [ "$gm_line" = "gm_like=$gm_like" ] && echo "sent $2 -" >backlog/record &&
        mv backlog/record "backlog/new/sent.$2" && echo "$2" || return
    gm_recorded=1 gm_outstanding=$((gm_outstanding + 1)) gm_room=$((gm_room - 1))
}

# Once the scheduler's limit is known, only now and then is more offered than that.
gm_pass() {
    gm_update_journal || return
    gm_refusal='' gm_recorded='' gm_most='' gm_room=1000000 gm_growth=2
    [ ! -e backlog/most ] || read -r gm_most <backlog/most
    if [ -n "$gm_most" ]; then
        gm_room=$((gm_most > gm_outstanding ? gm_most - gm_outstanding : 1))
        gm_growth=$((gm_most <= gm_outstanding || $$ % 8 == 0 ? 2 : 0))
    fi
    while read -r gm_kind gm_value; do
        [ "$gm_kind" = submit ] || continue
        set -- $gm_value
        ! gm_give "$1" "$2" || { shift 2 && set -- "$gm_taker" "$@"; }
        gm_taker=
        gm_submit_all "$@" || break
    done <backlog/plan
    gm_taker=
    [ -z "$gm_recorded" ] || gm_update_journal
}

# Other jobs of ours that have just ended may still count against the scheduler's limit. And if none is left
# there, nobody will come after this one. But under a limit of one, this job is what is in the way.
gm_passes() {
    for gm_pause in 1 1 2 4 8 15 30 60 60 60 ''; do
        [ ! -e backlog/wanted ] || rm -f backlog/wanted
        gm_pass || return
        [ -n "$gm_refusal" ] || return 0
        { [ "$gm_where" = node ] && [ -n "$gm_pause" ]; } || break
        [ "$gm_refusal" != busy ] || [ "${gm_most:-2}" -gt 1 ] || break
        [ "$gm_outstanding" = 0 ] || { [ "$gm_pause" -le 2 ] && [ $((gm_outstanding + 1)) -lt "${gm_most:-0}" ]; } ||
            break
        sleep "$gm_pause"
    done
    [ "$gm_where" = home ] || gm_outstanding=$((gm_outstanding > 0 ? gm_outstanding : 1))
    [ "$gm_refusal" != busy ] || echo "$gm_outstanding" >backlog/most
}

gm_note_event() {
    [ -z "$gm_event" ] || true >"backlog/new/$gm_event"
    gm_event=
}

# One at a time has the lock, and goes on until nobody wants another pass. The others wait only until a pass
# has begun that will see what they did, or for the lock if they have an event to note.
gm_dispatch() {
    [ -n "$gm_event" ] || true >backlog/wanted
    while [ -e backlog/wanted ] || [ -n "$gm_event" ]; do
        if mkdir backlog/lock 2>/dev/null; then
            trap 'rmdir backlog/lock' EXIT
            gm_note_event
            gm_passes || return
            trap - EXIT
            rmdir backlog/lock
        elif [ -n "$(find backlog/lock -prune -mmin +2 2>/dev/null)" ]; then
            rmdir backlog/lock || return
        elif [ "$gm_where" = home ] || { [ ! -d backlog/lock ] && [ $((gm_misses += 1)) -gt 20 ]; }; then
            return 0
        else
            sleep 0.1 2>/dev/null || sleep 1
        fi
    done
}

# Succeeds if the scheduler would take this submission from here, but for a limit on jobs: gm_try NAME
gm_try() {
    gm_receipt=submissions/$1/try.$$/receipt
    mkdir "${gm_receipt%/*}" && cp "submissions/$1/trial" "submissions/$1/part" "${gm_receipt%/*}/" &&
        mv "${gm_receipt%/*}/part" "${gm_receipt%/*}/script" || return
    gm_as_helper "$1" "${gm_receipt%/*}" trial || gm_is_busy "$gm_receipt"
}

gm_command_node() {
    gm_where=node
    trap 'exit 1' HUP INT
    trap '' TERM USR1 USR2
    if mv backlog/new/.untried "backlog/trying.$$" 2>/dev/null; then
        read -r gm_name <"backlog/trying.$$"
        rm -f "backlog/trying.$$"
        if gm_try "$gm_name"; then
            true >inbox/nodes,yes
        elif [ -e "$gm_receipt" ]; then
            true >inbox/nodes,no
        fi
    fi
    gm_dispatch
}

gm_command_take() {
    gm_taker=$1 gm_like=$2 gm_event=$3
    gm_command_node
    gm_note_event
}

# If no job of ours is about to start, the submission has a `small` one for that, which runs no attempt.
gm_command_home() {
    gm_where=home
    if [ -n "$1" ] && [ ! -e backlog/new/.untried ] && gm_try "$1"; then
        echo "$1" >backlog/untried && mv backlog/untried backlog/new/.untried
        [ ! -e "submissions/$1/small" ] || gm_follow_up=$1
    fi
    gm_dispatch
    [ -z "$gm_follow_up" ] || gm_submit "$gm_follow_up" small none
}

gm_command_list() {
    gm_listed=$(gm_read_journal) || return
    [ -n "$gm_listed" ] || return 0
    gm_most=2 gm_state=waiting
    [ ! -e backlog/most ] || read -r gm_most <backlog/most
    [ "${gm_most:-2}" -gt 1 ] || gm_state=cramped
    printf '%s\n' "$gm_listed" | sed "s/ waiting / $gm_state /"
    printf '%s\n' "$gm_listed" | awk '{ split($5, where, ":"); file = "submissions/" $2 "/" where[1] "/receipt" }
        $5 != "-" && !seen[file]++ {
            while ((getline line <file) > 0) print "backlog-receipt", $2, where[1], line
            close(file)
        }'
}

gm_command_open() {
    for gm_list in $(printf '%s\n' "$@" | grep -lF -f - backlog/packed/* 2>/dev/null); do
        gm_unpack "${gm_list##*/}" || return
    done
}

gm_command_drop() {
    cat backlog/new/jobs.* backlog/journal 2>/dev/null |
        awk -v ids=" $* " '$1 == "job" && index(ids, " " $3 "." $4 " ") { print $2 }' |
        while read -r gm_tag; do true >"backlog/new/gone,$gm_tag"; done
}

gm_command=gm_command_$1
shift
"$gm_command" "$@"
