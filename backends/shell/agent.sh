# shellcheck shell=sh
# What a helper asks of a site. This text is sent to `sh` on each new channel and is never stored there.
#
# A queue's folder at the site:
#   attempts/TAG/job            what to run; its first line is "# SUBMISSION NUMBER ENTRY..."
#   attempts/TAG/STATE          an empty file whose name is the attempt's state (see runner/statefile.py)
#   attempts/TAG/overtime       exists if the last start used up its time
#   attempts/TAG/run.N/         the sandbox (work/, which may be a link) and the outputs of the Nth start
#   kept/TAG/                   intermediate files, and outputs that passed their budget; no sweep frees them
#   relayed/NAME/data           an input from another site, for as long as its batch needs it
#   submissions/NAME/           the batch script, the wrapper, the receipt and the scheduler's logs
#   store/KEY-SIZE-CRC          a pack of small inputs, or one large one (see files/store.py)
#   shared/                     the copies of large files that running jobs share (see runner/sharing.sh)
#   images/KEY/                 container images that jobs have pulled (see glidein/container.py)
#   credentials/NAME.d/NAME     a delegated proxy or a token, in a folder that a container can be given
#   backlog/                    the attempts that wait for their turn (see backlog/dispatch.sh)
#   inbox/TAG,STATE             a hint that a state file has changed
#   gate/EPOCH/                 the only place from which tickets can enter attempts/
#   mark/RUN-SERIAL-CLUSTER/    an empty folder that says how far the queue had come (see gahp/marks.py)
#   tmp/                        uploads under way

# Each request is a line "MARK SIZE COMMAND" and then SIZE bytes for the command's input. The reply is
# the command's output, a line "MARK STATUS", its errors, and a line "MARK".
gm_serve() {
    exec 3>&1
    # head copies in small blocks, which is slow for large inputs. Only some dd can count bytes.
    gm_take() { dd bs=65536 count="$1" iflag=count_bytes,fullblock 2>/dev/null; }
    [ "$(echo abc | { gm_take 1 && echo , && cat; })" = "$(printf 'a,\nbc')" ] || gm_take() { head -c "$1"; }
    echo "$1"
    while LC_ALL=C IFS=' ' read -r gm_mark gm_size gm_command; do
        if [ "$gm_size" = 0 ]; then
            gm_errors=$(gm_evaluate 2>&1 >&3 3>&- </dev/null)
        else
            # If the input is cut short, the reply would be wrong, and the rest would be read as requests.
            gm_errors=$({ { gm_take "$gm_size" || kill -9 $$; } | gm_drain; } 2>&1 >&3 3>&-)
        fi
        printf '\n%s %s\n%s\n%s\n' "$gm_mark" "$?" "$gm_errors" "$gm_mark"
    done
    exit
}

gm_evaluate() {
    case $gm_command in *\\*) gm_command=$(printf %b "$gm_command") ;; esac
    eval "$gm_command"
}

gm_drain() {
    (gm_evaluate)
    gm_status=$?
    cat >/dev/null
    return "$gm_status"
}

# Drop the variables of an enclosing batch job: gm_forget 'PATTERN|...' 'KEPT|...'
gm_forget() {
    # shellcheck disable=SC2034
    for gm_name in $(env | sed -n 's/^\([A-Za-z_][A-Za-z0-9_]*\)=.*/\1/p'); do
        eval "case \$gm_name in $2) ;; $1) unset \$gm_name ;; esac"
    done
}

# Bring the folder's mark up to MARK. If it is that of another manager's run, print it and fail.
gm_mark() {
    for gm_found in mark/*-*-*; do
        case $gm_found in
        "mark/$1") ;;
        'mark/*-*-*') mkdir -p "mark/$1" 2>/dev/null ;;
        "mark/${1%%-*}"-*) gm_replace_mark "$gm_found" "$1" 2>/dev/null ;;
        *) printf '%s\n' "$gm_found" && return 1 ;;
        esac
    done
    return 0
}

# Replace another run's mark, unless somebody else did first, and close its gates: gm_take_over FOUND MARK
gm_take_over() {
    gm_replace_mark "$1" "$2" && rm -rf gate/*
}

gm_replace_mark() {
    if [ -d "mark/$2" ]; then rm -r "$1"; else mv "$1" "mark/$2"; fi
}

# Make the folder ROOT, open the gate EPOCH and close all older ones. From then on no request of an
# earlier helper or connection, however late it arrives, can make a ticket or evict an entry.
# Status 77 says that the folder does not bear MARK: gm_fence ROOT EPOCH [MARK]
gm_fence() {
    mkdir -p "${1%/*}" && umask 077 && mkdir -p "$1" && cd "$1" || return
    [ -z "$3" ] || gm_mark "$3" || return 77
    mkdir -p attempts submissions store inbox tmp "gate/$2" || return
    for gate in gate/*; do
        epoch=${gate#gate/}
        case $epoch in *[!0-9]* | "$2") continue ;; esac
        if [ "$epoch" -gt "$2" ]; then
            rm -rf "gate/$2"
            echo "a newer manager uses this queue's folder" >&2
            return 1
        fi
        rm -rf "$gate" || return
    done
    pwd
}

# Sites purge empty folders too.
gm_whole() {
    [ -d attempts ] && [ -d submissions ] && [ -d store ] && [ -d inbox ] && [ -d tmp ]
}

# Unpack standard input into a folder. tar accepts an archive that was cut between two members, so the
# last member is a marker.
gm_unpack() {
    tar -xpf - -C "$1" && rm "$1/complete"
}

# Make the tickets of a submission and hand it to the scheduler: gm_submit EPOCH NAME COMMAND
# Status 74 (the gate is closed) and 75 (writing failed) say that the command did not run. The receipt is
# written whether or not anybody still listens.
gm_submit() {
    [ -d "gate/$1" ] || return 74
    gate=gate/$1/$2
    mkdir "$gate" && gm_unpack "$gate" || return 75
    if [ -e "$gate/packed" ]; then
        mkdir -p backlog/new backlog/packed && mv -f "$gate/dispatch" backlog/ &&
            mv "$gate/submission" "submissions/$2" && mv "$gate/packed" "backlog/packed/$2"
    else
        mv "$gate"/attempts/* attempts/ && mv "$gate/submission" "submissions/$2"
    fi && rm -r "$gate" && cd "submissions/$2" && true >receipt.part || return 75
    (eval "$3") >receipt.part 2>&1 </dev/null
    mv receipt.part receipt && cat receipt
}

# In a submission's folder: add its attempts to the backlog's journal. From then on, those that wait may start.
gm_enrol() {
    set -- ../../backlog
    { [ -d "$1/new" ] || mkdir -p "$1/new"; } && { [ ! -e dispatch ] || mv -f dispatch "$1/"; } &&
        { [ ! -e part ] || sh -c 'export -p' >exports; } && mv jobs "$1/new/jobs.$(date +%s).${PWD##*/}"
}

# Print the lines of the lists of packed attempts. It must come before a look at the folders, which are all there
# by the time that a list has gone.
gm_packed() {
    ! gm_has_packed || cat backlog/packed/* 2>/dev/null
}

gm_has_packed() {
    for list in backlog/packed/*; do [ ! -e "$list" ] || return 0; done
    return 1
}

# Print "TAG STATE" for each tag; "TAG -" if it has no folder, and "TAG ?" if its folder shows no state file.
# One that is still packed has a ticket.
gm_states() {
    if gm_has_packed; then
        { gm_packed; gm_folder_states "$@"; } |
            awk 'NF > 2 { packed[$1]; next } { print $1, ($2 == "-" && $1 in packed ? "ticket" : $2) }'
    else
        gm_folder_states "$@"
    fi
}

gm_all_states() {
    gm_packed | awk '{ print $1, "ticket" }'
    cd attempts && set -- * && cd .. && gm_folder_states "$@"
}

gm_folder_states() {
    for tag; do
        found='?'
        for state in "attempts/$tag/ticket" "attempts/$tag"/*,*; do
            [ -e "$state" ] && found=${state##*/}
        done
        [ "$found" = '?' ] && [ ! -e "attempts/$tag" ] && [ -x attempts ] && found=-
        printf '%s %s\n' "$tag" "$found"
    done
}

# Empty the inbox, and print its hints and the state files of their attempts and of the given ones.
gm_survey() {
    gm_states "$@"
    set -- inbox/*,*
    [ -e "$1" ] || return 0
    printf '%s\n' "$@" | xargs rm -f
    for hint; do
        hint=${hint#inbox/}
        printf '%s !%s\n' "${hint%,*}" "${hint#*,}"
        gm_folder_states "${hint%,*}"
    done
}

# Rename state files, each only if nobody else did first: gm_rename TAG FROM TO...
gm_rename() {
    ! gm_has_packed || sh backlog/dispatch open "$@" || return
    while [ $# -gt 0 ]; do
        ! mv "attempts/$1/$2" "attempts/$1/$3" || [ ! -d backlog/new ] || true >"backlog/new/gone,$1"
        gm_folder_states "$1"
        shift 3
    done
}

# Print the first line of the job files of the given tags, each after its tag.
gm_headers() {
    # shellcheck disable=SC2062
    ! gm_has_packed || printf '%s\n' "$@" | grep -hF -f - backlog/packed/* 2>/dev/null
    for tag; do
        { read -r _ header <"attempts/$tag/job"; } 2>/dev/null && printf '%s %s\n' "$tag" "$header"
    done
    return 0
}

# Print those of the given tags that used up their time.
gm_overtime() {
    for tag; do
        [ ! -e "attempts/$tag/overtime" ] || echo "$tag"
    done
}

# Write the Chirp inboxes, which come as lines "TAG TEXT", and print files' first lines so: gm_exchange LIMIT FILE...
gm_exchange() {
    awk '{ file = "attempts/" $1 "/chirp.in"; print substr($0, length($1) + 2) >file; close(file) }'
    limit=$1 && shift
    for file; do [ ! -s "$file" ] || printf '%s\n' "$file"; done |
        awk -F/ -v limit="$limit" '{ if ((getline line <$0) > 0) print $2, substr(line, 1, limit); close($0) }'
}

# Print the parts of files, each followed by a line SEPARATOR: gm_read SEPARATOR FILE START LENGTH...
# A negative START counts from the end.
gm_read() {
    separator=$1
    shift
    while [ $# -gt 0 ]; do
        gm_part "$1" "$2" "$3"
        printf '\n%s\n' "$separator"
        shift 3
    done
}

# The same for one part, with nothing after it. dd copies twice as fast as head, but only whole blocks.
gm_part() {
    case $2,$(($2 % 65536)),$(($3 % 65536)) in
    -*) tail -c "${2#-}" <"$1" ;;
    *,0,0) dd bs=65536 skip=$(($2 / 65536)) count=$(($3 / 65536)) <"$1" 2>/dev/null ;;
    0,*) head -c "$3" <"$1" ;;
    *) tail -c "+$(($2 + 1))" <"$1" | head -c "$3" ;;
    esac
}

# Print the size and name of each entry whose key begins with a line of standard input, the most lately
# used first. The store's bytes and entries in all go to standard error.
gm_held() {
    cd store || return
    { cat && echo && ls -t; } | awk -F '[-_]' '
        listing { size += $(NF - 1); count++; if ($1 in wanted) print }
        !listing { wanted[$1] }
        !NF { listing = 1 }
        END { printf "holds %.0f %d\n", size, count | "cat >&2" }' | xargs sh -c '[ $# = 0 ] || wc -c "$@"' sh
    return 0
}

# Fail if a fence has opened a gate later than EPOCH.
gm_in_time() {
    for gate in gate/*; do
        if [ "${gate#gate/}" -gt "$1" ] 2>/dev/null; then
            echo "the request came too late" >&2
            return 1
        fi
    done
}

# Unpack the last archive of an upload into the folder PLACE, and move the entries that its file `names`
# lists into the store. One that came in pieces has only its key for a name. A repeat finds some moved.
# After EPOCH nothing enters, as a later helper may have swept some of the pieces: gm_enter PLACE EPOCH
gm_enter() {
    mkdir -p "$1" && gm_unpack "$1" && gm_in_time "$2" && cd "$1" || return
    while read -r name; do
        [ ! -e "${name%%-*}" ] || { chmod 400 "${name%%-*}" && mv "${name%%-*}" "$name"; }
        [ ! -e "$name" ] || echo "$name"
    done <names | xargs sh -c '[ $# = 0 ] || { touch "$@" && mv -f "$@" ../../store/; }' sh &&
        cd ../.. && gm_remove "$1"
}

# Start downloading entries into the store, and print the pid. Each line of standard input is "KEY SIZE URL",
# and a key begins the file's SHA-256. A server that does not answer is not asked again: gm_download PLACE
gm_download() {
    command -v curl >/dev/null && command -v sha256sum >/dev/null || return
    mkdir "$1" && cd "$1" && cat >list && true >"done" || return
    (
        silent=
        while read -r key size url; do
            server=${url#*://}
            server=${server%%/*}
            case " $silent " in *" $server "*) continue ;; esac
            curl -qfsgL --proto =http,https --connect-timeout 5 --speed-limit 10000 --speed-time 30 \
                --max-filesize "$size" -o "$key" "$url" </dev/null
            case $? in 5 | 6 | 7 | 28 | 35 | 60) silent="$silent $server" ;; esac
            case $(sha256sum "$key") in
            "$key"*) sum=$(cksum <"$key") && chmod 400 "$key" && mv "$key" "../../store/$key-$size-${sum%% *}" ;;
            esac
            echo "$key" >>"done" || exit
        done <list
        rm -f ./*
    ) >/dev/null 2>&1 3>&- &
    echo $!
}

# Remove the images that no job has used for MINUTES. Nothing here says which a glide-in's jobs use, so all stay
# while any attempt waits or runs.
gm_drop_images() {
    for state in attempts/*/ticket attempts/*/claim,*; do
        case $state in *,ended=*) ;; *) [ ! -e "$state" ] || return 0 ;; esac
    done
    for image in images/*/; do
        [ -z "$(find "$image/lock" -mmin -3 2>/dev/null)" ] || continue
        find "$image" -maxdepth 1 -type f -mmin "+$1" -exec rm -f {} + 2>/dev/null
        ls "$image"*.sif >/dev/null 2>&1 || gm_remove "$image"
    done
}

# Mark the entries that standard input names as used. Then list what the attempts need, the entries from the
# most lately used on, those unused for more than MINUTES, and all else that a sweep may remove.
gm_inventory() {
    (cd store && xargs sh -c '[ $# = 0 ] || touch -c "$@"' sh)
    minutes=$1
    gm_packed | sed 's/^/needs /'
    cd attempts && set -- * && cd .. || return
    gm_headers "$@" | sed 's/^/needs /'
    [ ! -e backlog/dispatch ] || gm_tidy_backlog
    [ -e "attempts/$1" ] || gm_has_packed || ls -d backlog 2>/dev/null
    [ ! -d relayed ] || [ "$1" != '*' ] || find relayed -mindepth 1 -prune -mtime +0 -exec rm -rf {} +
    [ ! -d images ] || gm_drop_images "$minutes"
    # shellcheck disable=SC2012
    ls -t store | sed 's/^/entry /'
    find store -type f -mmin "+$minutes" | sed 's/^store./old /'
    ls -d cache/* submissions/* tmp/* 2>/dev/null
    [ ! -d shared ] || find shared \( -type f -links 1 -o -type l -mtime +0 \) -exec rm -f {} +
    rmdir cache 2>/dev/null
    return 0
}

# Have the journal forget the attempts that have been discarded.
gm_tidy_backlog() {
    # shellcheck disable=SC2046
    gm_states $(cat backlog/new/jobs.* backlog/journal | awk '$1 == "job" { print $2 }') |
        while read -r tag state; do [ "$state" != - ] || true >"backlog/new/forget,$tag"; done
    sh backlog/dispatch home
} >/dev/null 2>&1 </dev/null

# Remove what a sweep has chosen, unless a later fence has overtaken the request: gm_evict EPOCH PATH...
gm_evict() {
    gm_in_time "$1" || return
    shift
    gm_remove "$@"
}

# Replace credentials by those in the archive on standard input, if its SIZE is not 0, and remove all but
# the named ones: gm_credentials SIZE NAME...
gm_credentials() {
    if [ "$1" != 0 ]; then
        draft=credentials/draft.$$
        rm -rf "$draft"
        umask 077 && mkdir -p "$draft" && gm_unpack "$draft" || return
        for file in "$draft"/*; do
            name=${file##*/}
            # Jobs that the first release started read credentials/NAME.
            [ ! -f "credentials/$name" ] || { cp "$file" "$file.old" && mv -f "$file.old" "credentials/$name"; }
            mkdir -p "credentials/$name.d" && mv -f "$file" "credentials/$name.d/" || return
        done
    fi
    for file in credentials/*; do
        name=${file#*/}
        case " $* " in *" ${name%.d} "*) ;; *) [ ! -e "$file" ] || rm -rf "$file" || return ;; esac
    done
}

# A job may leave folders that it cannot write itself.
gm_remove() {
    rm -rf "$@" 2>/dev/null || { find "$@" -type d ! -perm -700 -exec chmod u+rwx {} \; 2>/dev/null; rm -rf "$@"; }
}
