#!/bin/sh
# The remote shell of a parallel job: grid-rsh [OPTION]... [USER@]HOST [OPTION]... COMMAND...
# The launch plan writes it in RUN/nodes, and calls it with --begin and --end around the program.
#
# The batch system starts `--serve CALL` on HOST. PBS gives such a task no streams or exit code, and every
# system may kill what a task leaves behind. So both pass through the files of the folder CALL, and the task
# stays for as long as a process has its mark in the environment. Each file is made beforehand and opened
# for each look, which is what makes NFS show another node's writes.

gm_nodes=$(cd -P "${0%/*}" && pwd) || exit 255
gm_naps=0 gm_apart=$(command -v setsid)
gm_fail() { printf 'grid-rsh: %s\n' "$1" >&2; exit 255; }
gm_read() { read -r gm_line <"$1"; } 2>/dev/null
gm_nap() { if [ $((gm_naps += 1)) -le 50 ]; then sleep 0.1; else sleep 1; fi; }

# The batch system's own list, in which a node may come many times.
gm_list() {
    case $1 in
    slurm) scontrol show hostnames "$SLURM_JOB_NODELIST" ;;
    pbs) cat "$PBS_NODEFILE" ;;
    lsf) echo "$LSB_MCPU_HOSTS" | awk '{ for (n = 1; n < NF; n += 2) print $n }' ;;
    sge) awk '{ print $1 }' "$PE_HOSTFILE" ;;
    *) uname -n ;;
    esac
}

# Start a task on $gm_host, outside the program's process group, which is killed without warning at its end.
gm_launch() {
    gm_read "$gm_nodes/path" && PATH=$gm_line:$PATH # the job may have changed its own
    gm_read "$gm_nodes/system"
    case $gm_line in
    slurm) # A step with all that the job has there. Versions that lack --overlap ignore its variable.
        unset SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_NTASKS_PER_NODE
        export SLURM_OVERLAP=1 SLURM_WHOLE=1
        set -- srun --nodes=1 --ntasks=1 --nodelist="$gm_host" --mem=0 --mpi=none --cpu-bind=none \
            --job-name=grid-rsh --chdir=/ --export=ALL "$@" ;;
    pbs) set -- pbsdsh -n "$(awk -v host="$gm_host" '$1 == host { print NR - 1; exit }' "$gm_nodes/list")" -- "$@" ;;
    lsf) set -- blaunch -z "$gm_host" -no-shell "$@" ;;
    sge) set -- qrsh -inherit -nostdin -noshell "$gm_host" "$@" ;;
    esac
    exec $gm_apart "$@"
}

# The caller's variables, as commands. Those that describe a node or a task yield to the other node's.
gm_exports() {
    awk -v q="'" 'BEGIN { for (name in ENVIRON) if (name ~ /^[A-Za-z_][A-Za-z0-9_]*$/ && name != "SHELLOPTS") {
        value = ENVIRON[name]; gsub(q, q "\"" q "\"" q, value)
        if (name ~ /^(SLURMD?|PBS|LSB|LSF|SGE)_|_VISIBLE_DEVICES$|^(HOST|HOSTNAME|TMP|TMPDIR)$/)
            printf "[ \"${%s+set}\" ] || ", name
        print "command export " name "=" q value q } }'
}

# A job that this one submits may inherit the mark, but has an id of its own.
gm_marked() {
    gm_job=$(env | grep -E '^(SLURM_JOB_ID|PBS_JOBID|LSB_JOBID|SGE_JOB_SPOOL_DIR)=' | sed q)
    grep -lsF "GRID_RSH_MARK=$gm_mark." /proc/[0-9]*/environ | xargs grep -lsF "$gm_job" /dev/null | cut -d/ -f3
}

# One that is just forking or executing can escape a single look.
gm_any_marked() { [ -n "$(gm_marked)" ] || { sleep 0.1 && [ -n "$(gm_marked)" ]; }; }

gm_end_marked() {
    for gm_signal in TERM 0 0 0 0 0 0 0 0 0 KILL; do
        # shellcheck disable=SC2046
        kill -"$gm_signal" $(gm_marked) 2>/dev/null || gm_any_marked || break
        sleep 0.2
    done
}

# The batch system's signals to the job are for the user's processes.
gm_outlast_signals() { trap : HUP INT TERM USR1 USR2 XCPU; }

# gm_begin MARK CORES PID, where PID is about to become the program.
gm_begin() {
    gm_end
    printf '%s\n' ${SLURM_JOB_NODELIST:+slurm} ${PBS_JOBID:+${PBS_NODEFILE:+pbs}} ${LSB_MCPU_HOSTS:+lsf} ${PE_HOSTFILE:+sge} |
        sed q >system && printf '%s\n' "$PATH" >path && gm_list "$(cat system)" >list &&
        awk 'NF && !seen[$1]++' list >hosts && awk -v cores="$2" '{ for (n = 0; n < cores; n++) print }' hosts >slots &&
        echo "$3" >running && echo yes >guarding || return
    $gm_apart /bin/sh "$gm_nodes/grid-rsh" --guard "$1" "$3" </dev/null >/dev/null 2>&1 6>&- 7>&- 8>&- &
}

# It has a session of its own, as `gm_watch` has, since some systems end a job by killing its process group.
gm_guard() {
    gm_outlast_signals
    while kill -0 "$2" && [ -s running ]; do gm_nap; done
    true >running
    gm_naps=0 gm_mark=$1
    while [ "$gm_naps" -lt 50 ] && grep -qs . call.*/serving; do gm_nap; done
    gm_end_marked
    true >guarding
}

gm_end() {
    true >running
    while [ "$gm_naps" -lt 70 ] && [ -s guarding ]; do gm_nap; done
}

# Input goes in slices, each once the last is taken, so that an endless one cannot fill the disk.
gm_send() {
    trap 'kill $!; exit' TERM
    gm_slice=1
    while { LC_ALL=C dd bs=65536 count=256 <&5 >>in 2>copied & } && wait $! && ! grep -q '^0+0' copied; do
        echo $((gm_slice += 1)) >sent
        until gm_read taken && [ "$gm_line" = "$gm_slice" ]; do gm_nap; done
    done
    echo all >sent || kill $$
}
gm_stop_sending() { grep -qx all sent || kill "$gm_sender" 2>/dev/null; }

gm_is_running() { [ -s serving ] && [ ! -s code ]; }
gm_receive() {
    exec 3<in
    while gm_is_running && [ "$gm_line" != all ]; do
        gm_read sent
        { true <in && cat <&3 && echo "$gm_line" >taken; } || break
        [ "$gm_line" = all ] || gm_nap
    done
}

# On the other node, beside the task PID: gm_watch PID
gm_watch() {
    gm_outlast_signals
    gm_read ../running
    gm_start=$gm_line gm_mark=${PWD##*/}
    while gm_is_running && kill -0 "$1"; do gm_tend "$1"; done
    trap gm_end_marked TERM
    while gm_any_marked; do echo yes >stays; gm_tend "$1"; done
    true >serving
}

gm_tend() {
    { gm_read ../running && [ "$gm_line" = "$gm_start" ] && kill -0 "$1" && ! gm_read hangup; } || gm_end_marked
    gm_nap
    true >>out 2>>err
}

gm_serve() {
    cd "$1" && gm_read ../running && echo yes >serving || exit
    gm_outlast_signals
    $gm_apart /bin/sh "$gm_nodes/grid-rsh" --watch $$ >/dev/null 2>&1 &
    { gm_outlast_signals && gm_receive; } | {
        gm_outlast_signals
        # shellcheck source=/dev/null
        (gm_command=$(cat command) && . ./environment && cd "$PWD" && export GRID_RSH_MARK="${1##*/}." &&
            exec "${SHELL:-/bin/sh}" -c "$gm_command") >>out 2>>err
        echo $? >code || true >serving # the disk may be full
    }
    until wait; do :; done
}

gm_call() {
    gm_folder=$(mktemp -d "$gm_nodes/call.XXXXXXXX") || exit 255
    { echo "umask $(umask)" && GRID_NODE=$gm_host gm_exports; } >"$gm_folder/environment" && cd "$gm_folder" &&
        printf '%s\n' "$*" >./command && touch in out err sent taken code stays serving hangup || exit 255
    gm_launch /bin/sh "$gm_nodes/grid-rsh" --serve "$gm_folder" </dev/null >log 2>&1 3>&- 4>&- 5>&- 6>&- 7>&- 8>&- 9>&- &
    gm_task=$!
    { command exec 5<&0; } 2>/dev/null || exec 5</dev/null
    gm_send >/dev/null 2>&1 &
    gm_sender=$! gm_code='' gm_gone=''
    trap 'gm_stop_sending; echo yes >hangup' EXIT
    trap 'exit 255' HUP INT TERM
    exec 3<out 4<err
    until [ -n "$gm_code$gm_gone" ]; do
        gm_nap
        kill -0 "$gm_task" 2>/dev/null || gm_gone=yes
        ! gm_read code || gm_code=$gm_line
        { true <out 5<err && cat <&3 && cat <&4 >&2; } || exit 255
    done
    gm_stop_sending
    trap - EXIT
    [ -n "$gm_code" ] || { true >serving && gm_fail "its task on $gm_host failed: $(cat log)"; }
    # The next call may need the slot that this task has.
    while kill -0 "$gm_task" 2>/dev/null; do gm_read stays && exit "$gm_code"; sleep 0.1; done
    exec 3<&- 4<&-
    rm -rf "$gm_folder" 2>/dev/null
    exit "$gm_code"
}

# Those of rsh, and those that launchers give to ssh.
gm_options() {
    OPTIND=1
    while getopts :nl:o:p:i:F:46aAdKqtTxX gm_option; do
        case $gm_option in
        n) exec </dev/null ;;
        l) gm_user=$OPTARG ;;
        [?:]) gm_fail "cannot use the option -$OPTARG" ;;
        esac
    done
}

case $1 in
--begin) cd "$gm_nodes" && gm_begin "$2" "$3" "$4"; exit ;;
--guard) gm_guard "$2" "$3"; exit ;;
--end) cd "$gm_nodes" && gm_end; exit ;;
--watch) gm_watch "$2"; exit ;;
--serve) gm_serve "$2"; exit ;;
esac
gm_user=
gm_options "$@" && shift $((OPTIND - 1))
[ $# = 0 ] || { gm_asked=$1 && shift && gm_options "$@" && shift $((OPTIND - 1)); }
[ $# -gt 0 ] || gm_fail "usage: grid-rsh [-n] [-l USER] HOST COMMAND..."
case $gm_asked in *@*) gm_user=${gm_asked%@*} gm_asked=${gm_asked##*@} ;; esac
[ -z "$gm_user" ] || [ "$gm_user" = "$(id -un)" ] || gm_fail "a job cannot run a command as $gm_user"
[ "$gm_asked" != localhost ] || gm_asked=$GRID_NODE
gm_host=$(grep -ixF -e "$gm_asked" "$gm_nodes/hosts" || gm_asked=$gm_asked awk 'BEGIN { asked = ENVIRON["gm_asked"] }
    index($1 ".", asked ".") == 1 || index(asked ".", $1 ".") == 1 { print; exit }' "$gm_nodes/hosts")
[ -n "$gm_host" ] || gm_fail "$gm_asked is not a node of this job, which has $(paste -s -d ' ' "$gm_nodes/hosts")"
[ "$gm_host" != "$GRID_NODE" ] || exec "${SHELL:-/bin/sh}" -c "$*"
gm_call "$@"
