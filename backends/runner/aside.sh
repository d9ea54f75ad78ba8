# shellcheck shell=sh disable=SC2154
# The part of the wrapper that keeps some outputs from going home. The job file's gm_stay calls it.
#
#   wrapper aside RUN PLACE PATH...   in the sandbox: move these paths, which begin with `./`, to RUN/PLACE
#   wrapper rebind TAG N WORD...      put bound/ back, and fill it anew as `gm_put_aside bound WORD...` does
#
# The start's folder then has them under their names in the sandbox:
#   kept/        the intermediate files
#   bound/       the outputs whose destination is a path at some site
#   PLACE.list   the lines of `ls -ldn` for all that is in each, which outlast it

# Whatever holds a link, lies behind one or cannot be moved is left, and so goes home.
gm_command_aside() {
    gm_place=$1/$2
    shift 2
    for gm_path; do
        gm_above=${gm_path%/*}
        { [ -e "$gm_path" ] && [ ! -h "$gm_path" ] && [ ! -e "$gm_place/$gm_path" ]; } || continue
        [ "$(cd "$gm_above" && pwd -P)" = "$(pwd -P)${gm_above#.}" ] || continue
        { chmod -R u+rX "$gm_path" && [ -z "$(find "$gm_path" ! -type f ! -type d)" ]; } || continue
        [ ! -d "$gm_path" ] || chmod u+w "$gm_path"
        mkdir -p "$gm_place/$gm_above" && mv "$gm_path" "$gm_place/$gm_path"
    done
    return 0
}

# gm_put_aside PLACE all | gm_put_aside PLACE these PATH...
gm_put_aside() {
    if [ "$2" = all ]; then
        gm_changes . -exec sh "$gm_self" aside "$gm_run" "$1" {} +
    else
        (gm_place=$1 && shift 2 && gm_command_aside "$gm_run" "$gm_place" "$@")
    fi
    [ ! -d "$gm_run/$1" ] ||
        (cd "$gm_run/$1" && find .//. -mindepth 1 -exec ls -ldn {} +) >"$gm_run/$1.list"
}

# The job's destinations may have been edited since it ended.
gm_command_rebind() {
    gm_open "$1" "$2" && gm_plain_tools && rm -f "$gm_run/sizes" "$gm_run/bound.list" || return
    shift 2
    # shellcheck disable=SC2016
    cd "$gm_run/bound" && find . -type d -exec chmod u+w {} + &&
        find . -type d -exec sh -c 'cd "$0" && mkdir -p "$@"' "$gm_work" {} + &&
        find . -type f -exec sh -c 'for path; do mv "$path" "$0/$path" || exit; done' "$gm_work" {} + &&
        cd "$gm_work" && rm -r "$gm_run/bound" && gm_put_aside bound "$@"
}

# Print the records for `large`.
gm_aside_records() {
    for gm_place in kept bound; do
        [ ! -s "$gm_run/$gm_place.list" ] ||
            { printf '0 aside,%s ' $gm_place && cat "$gm_run/$gm_place.list" && printf '\0\0'; } || return
    done
}
