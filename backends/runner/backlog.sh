# shellcheck shell=sh disable=SC2154
# The part of the wrapper that serves the site's backlog (see backlog/dispatch.sh).
#
# If the site keeps one, the job file sets gm_batch, gm_backlog_id, gm_success, gm_retries and gm_final, the exit
# codes after which there is no retry. For a job that went ahead of its ancestors, it defines gm_ancestors,
# gm_inputs_at_home and gm_is_joined.

# gm_note_event EVENT [TAG]
gm_note_event() {
    [ -n "$2$gm_batch" ] && true >"$gm_root/backlog/new/$1,${2:-${gm_attempt##*/}}"
} 2>/dev/null

# Tell the backlog of an event, and let it go on if any of the FLAGs is set, or none is given: gm_tell EVENT FLAG...
gm_tell() {
    [ -z "$1" ] || gm_note_event "$1" || return 0
    shift
    for gm_name in "$@" ''; do
        [ -z "$gm_name" ] || [ ! -e "$gm_root/backlog/new/.$gm_name" ] || break
    done
    { [ -z "$gm_name" ] && [ $# -gt 0 ]; } || sh "$gm_root/backlog/dispatch" node </dev/null >/dev/null 2>&1
} 2>/dev/null

# ENDING is what the exit record says. A failure may pause its batch. A job that was killed submits no others, so
# that cancelling all of a user's jobs stops their work.
gm_tell_end() {
    case $gm_signal,$1, in
    ,*,fetching=1, | ,fault=sandbox,) gm_tell stopped waiting ;;
    ",exit=$gm_success,"*sizes=?*,) if [ -s "$gm_run/asked" ]; then gm_tell ok waiting; else gm_tell failed; fi ;;
    ,*) gm_tell failed ;;
    *) if [ -e "$gm_attempt/overtime" ]; then gm_tell failed; else gm_note_event stopped; fi ;;
    esac
}

gm_is_paused() {
    [ "$gm_runs" = 1 ] && [ -n "$gm_pauses" ] && [ -e "$gm_root/backlog/new/.paused.$gm_batch" ]
}

# A retry may have a job file of its own, which differs only in its plan.
gm_choose_job() {
    gm_tries=0 gm_rest=$gm_failures gm_job=$gm_attempt/job
    while [ "$gm_rest" != "${gm_rest#*+}" ]; do gm_tries=$((gm_tries + 1)) gm_rest=${gm_rest#*+}; done
    [ ! -e "$gm_job.$gm_tries" ] || gm_job=$gm_job.$gm_tries
}

# After a failure that has a retry left, the state file becomes a ticket again, with the exit codes so far.
# A code past 128 may be the scheduler's doing, which the helper finds out.
gm_try_again() {
    gm_code=${gm_result%%,*}
    gm_code=${gm_code#exit=}
    case $gm_code in *[!0-9]*) return 0 ;; esac
    case " $gm_success $gm_final " in *" $gm_code "*) return 0 ;; esac
    [ "$gm_code" -le 128 ] && [ "$gm_tries" -lt "$gm_retries" ] && [ -e "$gm_run/started" ] || return 0
    set -- "id=$gm_backlog_id,runs=$gm_runs,host=$gm_host,ended=$(date +%s)"
    gm_advance "ticket,$1,failures=$gm_failures+$gm_code" || return 0
    rm -rf "$gm_run/work" "${gm_run:?}/${gm_sandbox%%/*}" 2>/dev/null
    gm_cancel_taken
    gm_tell again
    exit 0
}

# Move all that is at FROM to TO, and into the folders that are there: gm_merge FROM TO [BEFORE]
# With BEFORE, lines that both have added to that are joined, if gm_is_joined says so.
gm_merge() {
    if [ -d "$1" ] && [ ! -h "$1" ] && [ -d "$2" ]; then
        for gm_name in "$1"/* "$1"/.[!.]* "$1"/..?*; do
            [ -e "$gm_name" ] || [ -h "$gm_name" ] || continue
            gm_merge "$gm_name" "$2/${gm_name##*/}" ${3:+"$3/${gm_name##*/}"} || return
        done
    elif [ -f "$2" ] && [ -f "$3" ] && gm_is_joined "$3" && gm_size=$(($(wc -c <"$3"))) &&
        gm_has_added "$1" "$3" && gm_has_added "$2" "$3"; then
        tail -c "+$((gm_size + 1))" "$1" >>"$2"
    else
        [ ! -d "$2" ] && { [ -d "${2%/*}" ] || mkdir -p "${2%/*}"; } && mv -f "$1" "$2"
    fi
}

gm_has_added() {
    head -c "$gm_size" "$1" | cmp -s - "$2"
}

# Give each NAME in `outputs` its PATH in `home`. A folder leaves behind what an earlier NAME has taken from it,
# and that is laid over it: gm_arrange NAME PATH...
gm_arrange() {
    [ $# -gt 0 ] || return 0
    [ ! -e "outputs/$1" ] || mv "outputs${1:+/$1}" "taken.$#" || return
    (shift 2 && gm_arrange "$@") && { [ ! -e "taken.$#" ] || gm_merge "taken.$#" "home$2"; }
}

gm_link() {
    ln "$1" "$2" 2>/dev/null || cp -p "$1" "$2"
}

# Set gm_made to a folder that has what an attempt made, under the paths that it will have at home. The first
# job that needs it makes it, of links where it can: gm_outputs_of TAG NAME PATH...
gm_outputs_of() {
    for gm_made in "$gm_root/attempts/$1"/done,*; do gm_made=${gm_made#*,runs=}; done
    gm_made=$gm_root/attempts/$1/run.${gm_made%%,*}
    [ -d "$gm_made/home" ] || (
        gm_kept=$gm_root/kept/$1 gm_draft=$gm_made/arranging.${gm_attempt##*/}.$gm_runs
        shift
        [ -s "$gm_made/sizes" ] && mkdir "$gm_draft" && cd "$gm_draft" && mkdir outputs home || exit
        [ ! -s ../pack.tar ] || tar -xpf ../pack.tar -C outputs || exit
        [ ! -s ../large ] || xargs -0 -n 2 sh "$gm_self" link "$gm_kept" <../large || exit
        gm_link ../stdout outputs/.grid-stdout && gm_link ../stderr outputs/.grid-stderr &&
            gm_arrange "$@" && mv home ..
        cd .. && rm -rf "$gm_draft"
    )
    gm_made=$gm_made/home
    [ -d "$gm_made" ]
}

# wrapper link KEPT RECORD FOLDER   Add what one record of `large` names to `outputs`. What is kept moves to KEPT.
gm_command_link() {
    gm_name=${2#* * }
    case $2 in
    "0 left "* | "0 aside,bound "*) return 0 ;;
    "0 aside,kept "*) gm_name=. ;;
    esac
    [ -z "$3" ] || {
        gm_link "$(realpath "$3/$gm_name" 2>/dev/null || echo "$3/$gm_name")" piece && gm_merge piece "outputs/$gm_name"
        return
    }
    for gm_kept in ../kept "$1"; do
        if [ -e "$gm_kept/$gm_name" ] &&
            { cp -RPpl "$gm_kept/$gm_name" piece || { rm -rf piece && cp -RPp "$gm_kept/$gm_name" piece; }; }; then
            gm_merge piece "outputs/$gm_name" && rm -rf piece
            return
        fi
        rm -rf piece
    done 2>/dev/null
    return 1
}

# Take copies of what one ancestor made of the job's inputs. gm_inputs_at_home calls a command with the PATH and
# the NAME of each: gm_inherit TAG NAME PATH...
gm_inherit() {
    gm_outputs_of "$@" && gm_inputs_at_home gm_inherit_input
}

gm_inherit_input() {
    [ -e "$gm_made$1" ] || [ -h "$gm_made$1" ] || return 0
    cp -RPp "$gm_made$1" "$gm_run/copy" && mkdir -p "$gm_run/layer" &&
        gm_merge "$gm_run/copy" "$gm_run/layer/$2" "$gm_work/$2" && rm -rf "$gm_run/copy"
}

# Lay what has been taken over the sandbox. It came from ancestors that may have run in any order.
gm_lay() {
    [ ! -d "$gm_run/layer" ] || { gm_merge "$gm_run/layer" "$gm_work" && rm -rf "$gm_run/layer"; }
}

gm_require_input() {
    [ -e "$gm_work/$2" ]
}

gm_take_inheritance() {
    cd "$gm_work" && gm_ancestors && gm_inputs_at_home gm_require_input
}
