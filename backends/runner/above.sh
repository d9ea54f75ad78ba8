# shellcheck shell=sh disable=SC2154
# The part of the wrapper that saves what a job writes above its sandbox, as glidein/above.py does for the starter.
# It starts no process if there is nothing to move.

# Make the start's folder, and the sandbox in it. If that lies deeper, `work` is a link to it.
gm_make_folders() {
    set -- "$gm_work"
    while [ "$1" != "$gm_run" ]; do set -- "${1%/*}" "$@"; done
    mkdir -m 700 "$@" && { [ $# = 2 ] || ln -s "${gm_work#"$gm_run"/}" "$gm_run/work"; }
}

# Run COMMAND PARENT FOLDER for each parent of the sandbox, with the folder of the sandbox that stands for it.
gm_for_parents() {
    gm_inner=$gm_work gm_level=1
    while [ "${gm_inner%/*}" != "$gm_run" ]; do
        "$1" "${gm_inner%/*}" "$gm_work/.grid-above-$gm_level" || return
        gm_inner=${gm_inner%/*} gm_level=$((gm_level + 1))
    done
}

# gm_move_all FROM TO
gm_move_all() {
    for gm_path in "$1"/* "$1"/.[!.]* "$1"/..?*; do
        [ -e "$gm_path" ] || [ -h "$gm_path" ] || continue
        [ "$gm_path" != "$gm_inner" ] || continue
        [ -h "$gm_path" ] || [ ! -d "$gm_path" ] || [ -w "$gm_path" ] || chmod u+w "$gm_path"
        mkdir -p "$2" && mv "$gm_path" "$2/" || return
    done
}

gm_move_back() {
    [ ! -d "$2" ] || { gm_move_all "$2" "$1" && rmdir "$2"; }
}

gm_take_from_above() {
    gm_for_parents gm_move_all
}

# For a program that goes on from a checkpoint.
gm_put_back_above() {
    gm_for_parents gm_move_back
}
