# shellcheck shell=sh disable=SC2034,SC2154
# The part of the wrapper that holds each start of the program to gm_allowed seconds: allowed_execute_duration.

gm_limit_duration() {
    [ -n "$gm_allowed" ] || return 0
    gm_expire >/dev/null 2>&1 &
    gm_limiter=$!
}

# The program gets SIGTERM, and as long to end as the startd gives it.
gm_expire() {
    trap '' HUP TERM USR1 USR2 XCPU
    trap 'kill -s KILL $!; exit' ALRM
    sleep "$gm_allowed" &
    wait $! && read -r gm_process <"$gm_run/process" || return
    true >"$gm_run/expired"
    true >"$gm_attempt/overtime"
    kill -s TERM -- "-$gm_process" || kill -s TERM "$gm_process"
    sleep 10 &
    wait $! && { kill -s KILL -- "-$gm_process" || kill -s KILL "$gm_process"; }
}

# Once the program has ended. A run that expired counts as interrupted, whatever its exit code.
gm_check_duration() {
    [ -n "$gm_allowed" ] || return 0
    { kill -s ALRM "$gm_limiter" && wait "$gm_limiter"; } 2>/dev/null
    [ ! -e "$gm_run/expired" ] || gm_signal=EXPIRED
}
