# shellcheck shell=sh disable=SC2154
# Carries out one launch plan as a batch job. It needs POSIX tools, tar and gzip, and uses perl if it is there.
#
#   wrapper run TAG ID [ARRAY NUMBER]   claim the attempt as batch job ID, run it and record how it ended
#
# outputs.sh, checkpoints.sh, sharing.sh, backlog.sh and reuse.sh are put in front of this file, and have its other commands.
# The attempt's `job` file is the plan's script (see glidein/plan.py). It also sets gm_sandbox, gm_entries,
# gm_directory, gm_executable, gm_budget, gm_steps, gm_seconds, gm_restart_code and gm_time_signal, and
# defines gm_inputs and gm_outputs.
# `run` always exits 0, because schedulers act on some exit codes.

gm_self=$0
gm_root=${gm_self%/submissions/*}

# Read the job file, for the Nth start: gm_open TAG N
gm_open() {
    gm_attempt=$gm_root/attempts/$1
    set -- settings "$gm_attempt/run.$2"
    # shellcheck source=/dev/null
    [ -r "$gm_attempt/job" ] && . "$gm_attempt/job" && gm_work=$gm_run/$gm_sandbox
}

gm_has_step() {
    case " $gm_steps " in *" $1 "*) ;; *) return 1 ;; esac
}

# Run one of the plan's steps, if it has that.
gm_step() {
    gm_has_step "$1" || return 0
    sh "$gm_job" "$1" "$gm_run" "$gm_work" "$2" "$3" "$4" </dev/null >&2
}

# Rename the state file. This fails if the manager or a later start renamed it first. Over NFS, a rename
# whose reply was lost reports failure although it happened.
gm_advance() {
    mv "$gm_attempt/$gm_state" "$gm_attempt/$1" 2>/dev/null || [ -e "$gm_attempt/$1" ] || return
    gm_state=$1
    true >"$gm_root/inbox/${gm_attempt##*/},${1%%,*}"
    return 0
}

gm_claim() {
    gm_attempt=$gm_root/attempts/$1
    gm_state=ticket
    gm_runs=1 gm_failures='' gm_batch='' gm_inherits=''
    # A claim under our own id means that the scheduler has requeued us. A longer ticket is a retry's.
    for gm_old in "$gm_attempt/claim,id=$gm_id,runs="* "$gm_attempt"/ticket,*; do
        [ -e "$gm_old" ] || continue
        [ -n "$gm_reused" ] || [ ! -e "$gm_attempt/taken.$gm_part" ] || [ "${gm_old##*/claim,}" != "$gm_old" ] || return
        gm_state=${gm_old##*/}
        gm_runs=${gm_state#*,runs=}
        gm_runs=$((${gm_runs%%,*} + 1))
        case $gm_state in *,failures=*) gm_failures=${gm_state#*,failures=} && gm_failures=${gm_failures%%,*} ;; esac
    done
    # Slurm can exclude a node only by its own name for it.
    gm_host=${SLURMD_NODENAME:-$(uname -n)}
    [ -n "$SLURMD_NODENAME" ] || gm_host=${gm_host%%.*}
    gm_started=$(date +%s)
    gm_fields="id=$gm_id,runs=$gm_runs,host=$gm_host,started=$gm_started${gm_failures:+,failures=$gm_failures}$gm_reused"
    gm_steps=
    gm_open "$1" "$gm_runs"
    # Until the steps before `start` are done, the program is not to count as started.
    case $gm_steps in start*) gm_preparing= ;; *) gm_preparing=,fetching=1 ;; esac
    gm_paused=
    ! gm_is_paused || gm_paused=yes
    [ -z "$gm_inherits$gm_paused" ] || gm_preparing=,fetching=1
    gm_choose_job
    gm_advance "claim,$gm_fields$gm_preparing"
}

# Run the `finish` step with the job's fate, which a state file that was revoked holds.
gm_conclude() {
    gm_has_step finish || return 0
    set -- "$gm_attempt"/revoked,*fate=*
    if [ -z "$gm_signal" ]; then
        gm_step finish exit "$gm_result"
    elif [ -e "$1" ]; then
        gm_step finish "${1##*fate=}" "$gm_result" "it was stopped on request"
    elif [ -e "$gm_attempt/overtime" ]; then
        gm_step finish hold "$gm_result" "it reached its time limit"
    else
        gm_step finish evict "$gm_result" "it was stopped by SIG$gm_signal"
    fi
    gm_steps=
    [ ! -s "$gm_run/warning" ] || [ ! -e "$gm_run/started" ] ||
        { cp "$gm_run/warning" "$gm_run/log" && gm_fields=$gm_fields,warned=1; }
}

gm_finish() {
    [ -z "$gm_signal" ] || { gm_save_on_eviction; gm_conclude; }
    case $gm_signal,$1 in ,*,at=*) gm_ended=${1#*,at=} && gm_ended=${gm_ended%%,*} ;; *) gm_ended=$(date +%s) ;; esac
    gm_goes_on=
    ! gm_may_go_on "$1" || gm_goes_on=yes
    if [ -n "$gm_signal" ]; then
        gm_advance "claim,$gm_fields,ended=$gm_ended,interrupted=$gm_signal"
    else
        gm_advance "done,$gm_fields,ended=$gm_ended,$1"
    fi || { gm_tell '' waiting; exit 0; }
    [ -z "$gm_goes_on" ] || gm_go_on
    gm_cancel_taken
    gm_tell_end "$1"
    exit 0
}

# An entry's name ends in its size and checksum. One that is damaged is removed, and so is sent again.
gm_check_entries() {
    cd "$gm_root/store" || return
    # shellcheck disable=SC2086
    cksum $gm_entries 2>/dev/null | while read -r gm_sum gm_size gm_name; do
        case $gm_name in *-"$gm_size-$gm_sum") ;; *) rm -f "$gm_name" ;; esac
    done
    for gm_name in $gm_entries; do
        [ -e "$gm_name" ] || { echo "the site removed or damaged some inputs before the job started" >&2 && return 1; }
    done
}

# gzip checks a pack as it is read, which is enough for all but the first attempt of a batch job.
gm_has_only_packs() {
    for gm_name in $gm_entries; do
        case $gm_reused,$gm_name in ?*,*_*_*) ;; *) return 1 ;; esac
    done
}

gm_extract() {
    tar -xzpf "$gm_root/store/$1"
}

# Remove some members of a folder, which keeps its time: gm_unlink FOLDER PATH...
gm_unlink() {
    gm_parent=$1
    shift
    touch -r "$gm_parent" "$gm_run/stamp" && rm -rf "$@" && touch -r "$gm_run/stamp" "$gm_parent"
}

# Fill the empty file that stands for a large one, and has its time: gm_copy ENTRY MODE NAME
gm_copy() {
    touch -r "$3" "$gm_run/stamp" && chmod 600 "$3" && cp "$gm_root/store/$1" "$3" && chmod "$2" "$3" &&
        touch -r "$gm_run/stamp" "$3"
}

gm_make_sandbox() {
    gm_make_folders && true >"$gm_run/process" && exec 2>>"$gm_run/log" || return
    [ "$gm_runs" = 1 ] || rm -f "$gm_attempt/overtime"
    if [ -n "$gm_entries" ]; then
        gm_has_only_packs || gm_check_entries || return
        { cd "$gm_work" && gm_inputs; } || { gm_check_entries; return 1; }
    fi
    [ -z "$gm_inherits" ] || gm_take_inheritance || gm_finish "fault=heritage$gm_preparing"
    gm_step fetch || gm_finish "exit=$?,fault=fetch$gm_preparing"
    gm_take_checkpoint && gm_note_inputs && gm_restore_checkpoint
}

# Run the `start` step as the supervisor does. With no perl, this does less: it takes exit code 128+N for
# what may be signal N, measures nothing, and passes on signals that may have reached the program already.
gm_supervise() {
    set -- sh "$gm_job" start "$gm_run" "$gm_work"
    exec >&2
    ! command -v perl >/dev/null 2>&1 || exec perl "${gm_self%/*}/supervisor" "$gm_run" "$@"
    gm_apart=$(command -v setsid)
    $gm_apart "$@" &
    gm_process=$!
    echo "$gm_process" 2>/dev/null >"$gm_run/process"
    # shellcheck disable=SC2016
    $gm_apart sh -c 'trap "" HUP TERM USR1 USR2
        while kill -0 "$0" && kill -0 "$1"; do sleep 1; done; kill -s KILL -- "-$1"' $$ "$gm_process" 2>/dev/null &
    for gm_name in HUP TERM USR1 USR2 XCPU; do
        # shellcheck disable=SC2064
        trap "gm_result=; kill -s $gm_name -- -$gm_process 2>/dev/null" "$gm_name"
    done
    until [ -n "$gm_result" ]; do
        gm_result=ended
        wait "$gm_process"
        gm_code=$?
    done
    [ "$gm_code" -le 128 ] || gm_code=$gm_code,unsure=1
    mv "$gm_run/process" "$gm_run/process,exit=$gm_code"
}

# Some schedulers kill a job at its time limit and leave no word of why, so say it beforehand.
gm_time() {
    trap '' HUP TERM USR1 USR2 XCPU
    trap 'kill -s KILL $!; exit' ALRM
    sleep "$gm_seconds" &
    wait $! && true >"$gm_attempt/overtime"
}

# The witness is an idle process that dies of any signal that is sent to the whole job.
gm_call_witness() {
    sleep 99999999 >/dev/null 2>&1 &
    gm_witness=$!
}

# Succeeds if it was still alive.
gm_dismiss_witness() {
    set -- "$gm_witness"
    gm_witness=
    kill -s KILL "$1"
    wait "$1"
    [ $? = 137 ]
} 2>/dev/null

# Most schedulers signal all the processes of a job. HTCondor, and Slurm on request, signal only the first,
# and then the signal is passed on. A program that gets one twice may cut its own clean-up short.
# gm_warning is one that the user has asked for. If it comes to the wrapper alone, it does not stop the job.
gm_hear() {
    gm_warned=1
    case $1 in
    "$gm_time_signal") gm_signal=$1 && true >"$gm_attempt/overtime" ;;
    USR?) ;;
    "$gm_warning") [ -n "$gm_witness" ] || gm_signal=$1 ;;
    *) gm_signal=$1 ;;
    esac
    [ -n "$gm_witness" ] || return 0
    sleep 1
    if gm_dismiss_witness; then
        read -r gm_process <"$gm_run/process" && kill -s "$1" "$gm_process"
    else
        case $1 in USR?) ;; *) gm_signal=$1 ;; esac
    fi
    gm_call_witness
} 2>/dev/null

# A shell runs no trap while a command is in the foreground.
gm_run_program() {
    gm_timer=
    if [ -n "$gm_seconds" ]; then
        gm_time >/dev/null 2>&1 &
        gm_timer=$!
    fi
    gm_limit_duration
    gm_call_witness
    gm_supervise &
    gm_supervisor=$!
    until wait "$gm_supervisor"; do kill -0 "$gm_supervisor" 2>/dev/null || break; done
    gm_dismiss_witness || gm_warned=1
    [ -z "$gm_timer" ] || { kill -s ALRM "$gm_timer" && wait "$gm_timer"; } 2>/dev/null
    gm_check_duration
    set -- "$gm_run"/process,*
    [ ! -e "$1" ] || gm_result=${1##*/process,}
}

gm_listen() {
    gm_signal='' gm_warned='' gm_witness='' gm_result='' gm_time_signal=''
    for gm_name in HUP TERM USR1 USR2; do
        # shellcheck disable=SC2064
        trap "gm_hear $gm_name" "$gm_name"
    done
    # A background process ignores SIGINT, so it has no witness. SIGXCPU is each process's own.
    trap 'gm_signal=INT' INT
    trap 'gm_signal=XCPU' XCPU
    trap 'gm_warned=1' CONT
    gm_warning=$GRID_WARNING
    unset GRID_WARNING
    # shellcheck disable=SC2064
    [ -z "$gm_warning" ] || trap "gm_hear $gm_warning" "$gm_warning" 2>/dev/null
}

gm_command_run() {
    gm_listen
    gm_set_task "$2" "$3" "$4"
    gm_claim "$1" || gm_claim_again || { gm_tell '' untried; exit 0; }
    [ -n "$gm_paused" ] || gm_tell started untried idle
    gm_carry_out
}

gm_carry_out() {
    [ -z "$gm_paused" ] || gm_finish "fault=paused$gm_preparing"
    { [ -n "$gm_steps" ] && gm_make_sandbox; } || gm_finish fault=sandbox
    gm_step software || gm_finish "exit=$?,fault=software$gm_preparing"
    gm_step prepare || gm_finish "exit=$?,fault=prepare$gm_preparing"
    [ -z "$gm_preparing" ] || gm_advance "claim,$gm_fields" || gm_signal=TERM
    [ -z "$gm_signal" ] || gm_finish
    gm_run_program
    while [ "${gm_result%%,*}" = "exit=$gm_restart_code" ] && [ -e "$gm_run/started" ]; do
        [ -z "$gm_saves" ] || gm_save_checkpoint || { gm_conclude; gm_finish fault=checkpoint; }
        { [ -z "$gm_signal" ] && mv "$gm_run/process,$gm_result" "$gm_run/process"; } || break
        gm_result=
        gm_run_program
    done
    [ -z "$gm_signal" ] || gm_finish
    # A scheduler signals the processes of a job one by one, and the program may be first.
    case $gm_warned$gm_result in '' | 1* | signal=[129],* | signal=15,* | exit=137* | exit=143*) sleep 1 ;; esac
    [ -n "$gm_result" ] || gm_signal=${gm_signal:-KILL}
    [ -z "$gm_signal" ] || gm_finish
    gm_conclude
    gm_check_shared || gm_finish fault=sharing
    [ -z "$gm_batch" ] || gm_try_again
    gm_ending=fault=start
    [ ! -e "$gm_run/started" ] || gm_ending=sizes=$(gm_outputs gm_pack)
    [ -n "$gm_signal" ] || [ ! -e "$gm_attempt/overtime" ] || rm "$gm_attempt/overtime"
    gm_finish "$gm_result,$gm_ending"
}

gm_command=gm_command_$1
shift
"$gm_command" "$@"
