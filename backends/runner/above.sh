# shellcheck shell=sh disable=SC2154
# The part of the wrapper that saves what a job wrote beside its sandbox, as glidein/above.py does for the starter.

# Succeeds if this entry of the start's folder is not the job's. Whatever we put there must be named here.
gm_is_own() {
    case ${1##*/} in .grid-* | .nfs*) return 0 ;; esac
    if [ -d "$1" ] && [ ! -h "$1" ]; then
        case ${1##*/} in
        kept | bound | container | saving | restored | shell-???????? | gridmanager-software-*) return 0 ;;
        esac
    else
        case ${1##*/} in
        stdout | stderr | log | started | process | process,* | given | tick | stamp | linked) return 0 ;;
        asked | small | large | excess | sizes | pack.tar | rest.tar | kept.list | bound.list) return 0 ;;
        ad | command | warning | refused | renamed | software | layer) return 0 ;;
        esac
    fi
    return 1
}

# Move it into the sandbox. It starts no process if there is none.
gm_take_from_above() {
    for gm_above in "$gm_run" "$gm_run/.grid-parent"; do
        for gm_path in "$gm_above"/* "$gm_above"/.[!.]* "$gm_above"/..?*; do
            { [ -e "$gm_path" ] || [ -h "$gm_path" ]; } || continue
            [ "$gm_path" != "$gm_above/work" ] || continue
            [ "$gm_above" != "$gm_run" ] || ! gm_is_own "$gm_path" || continue
            [ -h "$gm_path" ] || [ ! -d "$gm_path" ] || [ -w "$gm_path" ] || chmod u+w "$gm_path"
            mkdir -p "$gm_work/.grid-above" && mv "$gm_path" "$gm_work/.grid-above/" || return
        done
    done
}
