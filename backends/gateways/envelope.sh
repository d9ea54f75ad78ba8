#!/bin/sh
# What a gateway runs. inputs.tar holds a site's folder with one attempt in it, for the usual wrapper.
#
#   envelope.sh         unpack it, and become the wrapper, so that the scheduler's signals reach that
#   envelope.sh seal    as the wrapper leaves: put `record` and `pack.tar` where the gateway expects them
#
# A record is the state file's name and a line break, the end of the log, NUL, and the wrapper's list `large`.
# Our standard streams are the program's, so nothing else may write to them.

seal() {
    cd "$1" || exit
    for state in site/attempts/*/ticket site/attempts/*/claim,* site/attempts/*/done,*; do
        [ ! -e "$state" ] || break
    done
    attempt=${state%/*} state=${state##*/}
    runs=${state#*,runs=}
    run=$PWD/$attempt/run.${runs%%,*}
    [ ! -e "$attempt/overtime" ] || state=$state,overtime=1
    [ ! -s "$run/sizes" ] ||
        { add_large_outputs && add_checkpoint && mv "$run/pack.tar" . && state=$state,pack=$(($(wc -c <pack.tar))); }
    {
        echo "$state"
        tail -c 2000 "$run/log" | tr -d '\0'
        printf '\0'
        [ ! -e "$run/large" ] || head -c 500000 "$run/large"
    } >record.new && mv record.new record
}

# The wrapper only lists them, for a helper that can read them where they lie.
add_large_outputs() {
    [ -s "$run/large" ] || return 0
    # shellcheck disable=SC2016
    xargs -0 -n 2 sh -c 'case $1 in "0 left "*) exit ;; esac
        cd "$2" && printf "%s\0" "${1#* * }" |
            LC_ALL=C tar -rhf "$0" --format=posix --null -T -' "$run/pack.tar" <"$run/large"
}

# A job that has no result may go on from this elsewhere.
add_checkpoint() {
    case $state in done,*) return 0 ;; esac
    for saved in "$attempt"/checkpoint.*/pack.tar; do true; done
    [ ! -e "$saved" ] ||
        { cp "$saved" "$run/.grid-checkpoint" && (cd "$run" && tar -rf pack.tar --format=posix .grid-checkpoint); }
}

unpack() {
    rm -rf site.new && mkdir site.new && (cd site.new && tar -xpf ../inputs.tar) && mv site.new site &&
        rm -f inputs.tar
}

if [ "$1" = seal ]; then
    seal "$2"
    exit
fi
# A scheduler that requeues the job may start it in the same folder.
case $(head -c 5 record 2>/dev/null) in done,) exit 0 ;; esac
echo claim >record
true >pack.tar
if [ ! -d site ] && ! said=$(unpack 2>&1); then
    printf 'done,fault=sandbox\n%s' "$said" >record
    exit 0
fi
(cd "${HOME:-/nowhere}") 2>/dev/null || HOME=$PWD
export HOME PATH
set -- site/attempts/*
exec sh "$PWD/site/submissions/only/wrapper" run "${1##*/}" 1 3>&1 9>&2 >/dev/null 2>&1
