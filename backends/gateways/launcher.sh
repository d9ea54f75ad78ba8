#!/bin/sh
# What an ARC CE or a Globus job manager starts. It becomes envelope.sh, which lies beside it.

# A renewed credential arrives in place, and so is whole only when a mark with its size follows.
take_renewed() {
    for mark in renewed.*.whole; do
        file=${mark%.whole}
        [ -e "$mark" ] && [ "$(cat "$mark")" = $(($(wc -c <"$file"))) ] && chmod 600 "$file" && rm "$mark" &&
            mv -f "$file" "credential.${file#renewed.}"
    done
}

parent() {
    read -r _ _ _ parent _ <"/proc/$1/stat"
}

# ARC's fork backend cancels a job by killing the parent of its job script, and leaves the rest running.
die_with() {
    while parent "$1" && [ "$parent" = "$2" ]; do sleep 1; done
    kill -s TERM -- -$$ && sleep 3 && kill -s KILL -- -$$
}

# A job manager that is restarted may submit a job twice, and submits those that were never committed.
# Only a requeue, which keeps the scheduler's id, may start it again.
id=${SLURM_JOB_ID:-${PBS_JOBID:-${LSB_JOBID:-${JOB_ID:-$(uname -n).$$}}}}
(set -C && echo "$id" >owner) 2>/dev/null || [ "$(cat owner)" = "$id" ] || exit 0
if [ ! -e commit ]; then
    printf 'done,fault=sandbox\nthe site started it before it was committed' >record
    exit 0
fi

take_renewed 2>/dev/null
watching=
for file in credential.*; do
    [ -e "$file" ] && chmod 600 "$file" && export "${file#credential.}=$PWD/$file" && watching=yes
done
if [ -n "$watching" ]; then
    (while sleep 5 && kill -0 $$; do take_renewed; done &) </dev/null >/dev/null 2>&1
fi
exec </dev/null >>stdout 2>>stderr
# GNU time may stand between us and ARC's job script.
for child in $$ $PPID; do
    if parent "$child" && [ "$(cat "/proc/$parent/comm")" = fork_job_script ]; then
        script=$parent
        parent "$script" && (die_with "$script" "$parent" &) >/dev/null
        exec setsid sh "$PWD/envelope.sh" 2>>stderr
    fi
done 2>/dev/null
exec sh "$PWD/envelope.sh"
