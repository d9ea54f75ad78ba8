# shellcheck shell=sh disable=SC2154
# The part of the wrapper that gives the site's jobs one read-only copy of each of a project's large files, by
# hard links. glidein/sharing.py does the same for the starter.
#
#   shared/KEY         in the site's folder: the copy, which is never the store's entry
#   shared/KEY.maker   a link to the file of the job that is making it. It only spares others the work
#   run.N/.grid-links/ this job's further link to each, N.link, and N.about: its entry and name, with its time
#   run.N/linked       their lines of `ls -dib`

# Succeeds if two files have the same modification time.
gm_as_old() {
    [ -z "$(find "$1" -newer "$2" && find "$2" -newer "$1")" ]
}

# Link the copy as N.link, if there is one that no job has touched.
gm_take_shared() {
    ln "$gm_shared" "$gm_own.link" 2>/dev/null || return
    { [ ! -w "$gm_own.link" ] && gm_as_old "$gm_own.link" "$gm_own.about"; } ||
        { rm -f "$gm_shared" "$gm_own.link" && return 1; }
}

# As gm_copy. KEY tells apart the names and modes of one entry: gm_share ENTRY MODE NAME KEY
gm_share() {
    gm_shares=$((${gm_shares:-0} + 1))
    gm_own=$gm_run/.grid-links/$gm_shares gm_shared=$gm_root/shared/$1.$4.$(date -r "$3" +%s.%N)
    chmod "$2" "$3" || return
    # No mode stops root, and a gateway's folder has only this job.
    if [ -w "$3" ] || [ -n "$gm_at_gateway" ]; then
        gm_copy "$@"
        return
    fi
    mkdir -p "$gm_root/shared" "$gm_run/.grid-links" && printf '%s\n' "$1" "${3#./}" >"$gm_own.about" &&
        touch -r "$3" "$gm_own.about" || return
    [ -e "$gm_shared" ] || ln -s "$PWD/$3" "$gm_shared.maker" 2>/dev/null ||
        while [ -n "$(find -L "$gm_shared.maker" -type f -cmin -2 2>/dev/null)" ]; do sleep 1; done
    if gm_take_shared; then
        touch -r "${3%/*}" "$gm_run/stamp" && ln -f "$gm_own.link" "$3" && touch -r "$gm_run/stamp" "${3%/*}"
    else
        gm_copy "$@" && { ! ln "$3" "$gm_own.link" || ln "$3" "$gm_shared" || true; } 2>/dev/null
    fi
    set -- "$?" "$3"
    rm -f "$gm_shared.maker"
    [ "$1" = 0 ] && { [ ! -e "$gm_own.link" ] || LC_ALL=C ls -dib "$2" >>"$gm_run/linked"; }
}

# Fail, with its name in the log, if a job has written to one. Only those whose time has changed are read.
gm_check_shared() {
    for gm_own in "$gm_run"/.grid-links/*.link; do
        gm_own=${gm_own%.link}
        { [ -e "$gm_own.link" ] && ! gm_as_old "$gm_own.link" "$gm_own.about"; } || continue
        read -r gm_name <"$gm_own.about"
        cmp -s "$gm_own.link" "$gm_root/store/$gm_name" || { sed 1d "$gm_own.about" >"$gm_run/log" && return 1; }
    done
}
