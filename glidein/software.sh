# shellcheck shell=sh disable=SC2154,SC3067
# The `software` step of a launch plan. software.py sets its variables. It needs no Python and no network.
#
# On a node, in a private folder of one of the places:
#   KEY                  a link to the newest whole KEY.XXXXXX. A new one never disturbs jobs in an older one
#   KEY.lock             a link whose text is the pid of the step that is making one
#   KEY.XXXXXX/env/      the environment
#   KEY.XXXXXX/files     what it consists of, which shows whether the node has purged any
#   KEY.XXXXXX/users/    a file for the pid of each job that may be using it
#   KEY.XXXXXX/layers/   the user's own packages for each snapshot, kept in the same way

gm_owner=$(id -u)-$(uname -n)

# Succeeds if the folder in this place is ours, and sets gm_base.
gm_is_ours() {
    gm_base=$1/gridmanager-software-$gm_owner
    [ -n "$1" ] && [ -O "$gm_base" ] && [ ! -L "$gm_base" ]
}

# Succeeds if any job still uses the folder, and forgets those that have ended.
gm_is_used() {
    set -- "$1" 1
    for gm_user in "$1"/users/*; do
        if kill -0 "${gm_user##*/}" 2>/dev/null; then set -- "$1" 0; else rm -f "$gm_user"; fi
    done
    return "$2"
}

# Succeeds if the link leads to a folder that is whole. It sets gm_found, and makes us a user.
gm_find() {
    [ -L "$1" ] && gm_found=$(cd -P "$1" 2>/dev/null && pwd) && [ -s "$gm_found/files" ] &&
        mkdir -p "$gm_found/users" && true >"$gm_found/users/$$" && gm_is_used "$gm_found" &&
        (cd "$gm_found" && LC_ALL=C xargs -0 ls -d <files) >/dev/null 2>&1
}

# Remove what no job has used for so long, and what was left half made. Age counts as well as use, because jobs
# may not see each other's processes: gm_tidy FOLDER MINUTES
gm_tidy() {
    for gm_old in "$1"/*.??????; do
        [ -d "$gm_old" ] || continue
        if [ -e "$gm_old/files" ]; then gm_age=$2; else gm_age=60; fi
        [ -z "$(find "$gm_old" -maxdepth 1 -mmin "-$gm_age" 2>/dev/null)" ] || continue
        gm_is_used "$gm_old" || rm -rf "$gm_old"
        [ -e "${gm_old%.*}" ] || rm -f "${gm_old%.*}"
    done
}

# After a restart of the node, another process may have the pid, so a lock also ends with age.
gm_is_locked() {
    kill -0 "$(readlink "$1.lock")" 2>/dev/null && [ -n "$(find "$1.lock" -mmin -120 2>/dev/null)" ]
}

# Of the jobs that start together on a node, one makes the folder gm_found: gm_once LINK IS_THERE MAKE
gm_once() {
    until ln -s $$ "$1.lock" 2>/dev/null; do
        if gm_is_locked "$1"; then
            sleep 0.2 2>/dev/null || sleep 1
        else
            rm -f "$1.lock" && ln -s $$ "$1.trial.$$" && rm "$1.trial.$$" || return
        fi
    done
    "$2" "$1" || gm_make "$1" "$3"
    set -- "$1" $?
    rm -f "$1.lock"
    return "$2"
}

gm_make() {
    gm_found=$(mktemp -d "$1.XXXXXX") || return
    (
        cd "$gm_found" && mkdir users && true >users/$$ && "$2" || exit
        find . \( -name users -o -name __pycache__ -o -name include \) -prune -o ! -type d -print0 >../files.$$ &&
            mv ../files.$$ files
    ) && ln -sfn "$gm_found" "$1" && return
    set -- $?
    rm -rf "$gm_found"
    return "$1"
}

# Succeeds if the store has the pack, and sets gm_packed. One that is being written has the size 1 in its name.
gm_find_pack() {
    for gm_packed in "$gm_store/$gm_key"-??*-*; do
        case $gm_packed in */"$gm_key"-1-*) ;; *) [ -z "$gm_store" ] || [ ! -f "$gm_packed" ] || return 0 ;; esac
    done
    return 1
}

# Check entries of the store against their names, and remove those that are damaged.
gm_verify() (
    cd "$gm_store" && touch -c "$@" || exit
    cksum "$@" 2>/dev/null | while read -r gm_sum gm_size gm_name; do
        case $gm_name in *-"$gm_size-$gm_sum") ;; *) rm -f "$gm_name" ;; esac
    done
    ls "$@" >/dev/null 2>&1
)

gm_lacks() {
    echo "the site removed or damaged its software" >&2
    exit "$gm_missing"
}

# The attempt that has the kit must leave a pack, even if its own node needs none.
gm_find_environment() {
    gm_find "$1" && { [ -z "$gm_kit" ] || gm_find_pack; }
}

gm_make_environment() {
    gm_wanted=
    if gm_find_pack && gm_verify "${gm_packed##*/}"; then
        tar -xf "$gm_packed" || return
    elif [ -n "$gm_kit" ]; then
        # shellcheck disable=SC2086
        gm_verify $gm_kit || gm_lacks
        gm_link_kit || return
        gm_wanted=pack
    else
        [ -d "$gm_given/kit" ] || gm_lacks
        mv "$gm_given/kit" . || return
    fi
    sh kit/install.sh environment && { [ -z "$gm_wanted" ] || gm_make_pack; } && sh kit/install.sh finish
}

gm_make_pack() {
    gm_draft=$gm_store/$gm_key-1-$$
    tar -chf "$gm_draft" kit && gm_sum=$(cksum <"$gm_draft") &&
        mv "$gm_draft" "$gm_store/$gm_key-${gm_sum##*[!0-9]}-${gm_sum%%[!0-9]*}" && return
    rm -f "$gm_draft"
    return 1
}

gm_make_layer() {
    gm_on_packages sh "$gm_software/install.sh" packages
}

gm_search() {
    for gm_place; do
        gm_is_ours "$gm_place" && gm_find_environment "$gm_base/$gm_key" && return
    done
    return 1
}

# The KiB of the package files. Installed, they take about four times as much.
gm_size() {
    if gm_find_pack; then
        set -- "$gm_packed"
    else
        set -- "$gm_given/kit"
        for gm_name in $gm_kit; do set -- "$@" "$gm_store/$gm_name"; done
    fi
    du -k "$@" 2>/dev/null | awk '{ sum += $1 } END { printf "%d", sum }'
}

# Set gm_base to the first place where programs can run, and where it leaves a fifth of the room. The last
# place is beside the sandbox, and is not judged.
gm_choose() {
    gm_needed=$(($(gm_size) * 6))
    for gm_place; do
        [ -z "$gm_place" ] || (umask 077 && mkdir -p "$gm_place/gridmanager-software-$gm_owner") 2>/dev/null
        gm_is_ours "$gm_place" || continue
        [ "$gm_place" != "$gm_run" ] && ! gm_is_locked "$gm_base/$gm_key" || return 0
        { echo true >"$gm_base/trial$$" && chmod 700 "$gm_base/trial$$" && "$gm_base/trial$$"; } 2>/dev/null
        gm_runs=$?
        rm -f "$gm_base/trial$$"
        [ "$gm_runs" = 0 ] || continue
        for gm_minutes in 10080 10; do
            gm_tidy "$gm_base" "$gm_minutes"
            [ "$(df -Pk "$gm_base" | awk 'NR == 2 { print $4 }')" -lt "$gm_needed" ] || return 0
        done
    done
    return 1
}

gm_note() {
    ln -sfn "$gm_found" "$gm_run/$1"
}

gm_is_installed() {
    gm_on_places gm_search && gm_note software && gm_software=$gm_found || return
    ! gm_find_pack || touch -c "$gm_packed"
    [ -z "$gm_layer" ] || { gm_find "$gm_software/layers/$gm_layer" && gm_note layer; }
}

# What it prints is the build's log, which is kept only if the build fails.
gm_install() {
    [ "$(uname -m)" = "$gm_machine" ] ||
        gm_fail "it is for $gm_machine, and the node is $(uname -m); set Arch in the site's attributes"
    gm_on_places gm_search ||
        { gm_on_places gm_choose && gm_once "$gm_base/$gm_key" gm_find_environment gm_make_environment; } || return
    gm_note software && gm_software=$gm_found || return
    if [ -n "$gm_layer" ]; then
        mkdir -p "$gm_software/layers" && gm_tidy "$gm_software/layers" 60 &&
            gm_once "$gm_software/layers/$gm_layer" gm_find gm_make_layer && gm_note layer || return
    fi
    rm -rf "$gm_given"
    true >"$gm_run/log"
}
