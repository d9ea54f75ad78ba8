# shellcheck shell=sh disable=SC2154,SC2016,SC2086
# The part of the wrapper that gathers a job's outputs, as glidein/outputs.py does for the starter.
# It needs GNU or BSD find and tar. The line before it sets gm_caches, a test for find.
#
#   wrapper pack TAG N [all | these NAME...]   gather the outputs of the Nth start, and print four sizes
#   wrapper list WARY NAME...                  in a kept folder: write `small` and `large` beside the wrapper
#   wrapper measure                            in a kept folder: print a "kept" record for each entry
#
# `pack` also works after the wrapper was killed. It leaves in the start's folder:
#   pack.tar   the folders, links and small files
#   large      records of two fields, each ended by NUL:
#                "SIZE MODE,TIME NAME" and a folder   a large file, which is read where it lies
#                "0 left NAME" and nothing            something that cannot be sent
#                "BYTES kept,FILES NAME" and nothing  an entry of the sandbox that did not fit in gm_budget
#                "0 aside,PLACE LINES" and nothing    what aside.sh has moved
#   kept/      the entries that did not fit

# Called once the sandbox is filled. `given` lists its folders, and whatever changes from now on gets a later
# status-change time than that file's, which no program can set back.
gm_note_inputs() {
    cd "$gm_work" || return
    [ -x "./$gm_executable" ] || chmod u+x "./$gm_executable"
    for gm_name in ./*/ ./.[!.]*/ ./..?*/; do
        [ ! -d "$gm_name" ] || { LC_ALL=C find . -mindepth 1 -type d -exec ls -dib {} + || return; break; }
    done >"$gm_run/given" || return
    # The file system's clock may tick as seldom as every two seconds. Some shells compare only whole seconds.
    for gm_pause in '' '' 0.004 0.01 0.1 0.1 0.2 0.2 0.2 0.2 1 1; do
        [ -z "$gm_pause" ] || sleep "$gm_pause" || sleep 1
        true >"$gm_run/tick" || return
        # shellcheck disable=SC3013
        [ ! "$gm_run/tick" -nt "$gm_run/given" ] || break
        [ -z "$gm_pause" ] || [ -z "$(find "$gm_run/tick" -newer "$gm_run/given")" ] || break
    done
}

gm_plain_tools() {
    export LC_ALL=C QUOTING_STYLE=literal COPYFILE_DISABLE=1
}

# Run find's ACTION on each new or changed file, and on each folder that is new or was moved, without
# entering it: gm_changes START ACTION...
gm_changes() {
    gm_stayed=
    [ ! -s "$gm_run/given" ] || gm_stayed=$(
        find . -type d -cnewer "$gm_run/given" \( -perm -500 -o -exec chmod u+rx {} \; \) -exec ls -dib {} + |
            awk '{ sub(/^ +/, "") } NR == FNR { given[$0]; next } $0 in given { print "-o -inum", $1 }' \
                "$gm_run/given" -
    )
    # Each job's link changes the status of a shared file. One counts only if it has another name, or a further one.
    gm_linked=
    [ ! -s "$gm_run/linked" ] || gm_linked=$(
        find . -type f -links +1 -exec ls -dib {} + |
            awk '{ sub(/^ +/, "") } NR == FNR { given[$0]; next } { names[$1]++ } $0 in given { stayed[$1] }
                END { for (inode in stayed) if (names[inode] == 1) print "! -inum", inode }' "$gm_run/linked" -
    )
    gm_start=$1
    shift
    find "$gm_start" -mindepth 1 -type d \( $gm_caches \) -prune -o \
        -cnewer "$gm_run/given" $gm_linked ! \( -type d \( -false $gm_stayed \) \) -prune "$@"
}

# Print the paths for pack.tar, each followed by NUL, and describe the rest: gm_list all | gm_list these NAME...
gm_list() {
    if [ "$1" = all ]; then
        gm_changes . -exec sh "$gm_self" walk "$gm_wary" "$gm_caches" {} +
        return
    fi
    shift
    for gm_name; do
        shift
        if [ -d "./$gm_name" ]; then
            set -- "$@" "./$gm_name/."
            [ -x "./$gm_name" ] || chmod u+rx "./$gm_name"
        elif [ ! -f "./$gm_name" ]; then
            [ -e "$gm_run/kept/$gm_name" ] || [ -e "$gm_run/bound/$gm_name" ] || gm_lacking=$gm_name
        elif [ -h "./$gm_name" ]; then
            gm_command_refuse "./$gm_name" || gm_command_describe "./$gm_name" || return
        else
            set -- "$@" "./$gm_name"
        fi
    done
    [ $# = 0 ] || gm_command_walk "$gm_wary" -false "$@"
}

# wrapper walk WARY UNWANTED PATH...   If WARY is -true, each file is first read on trial, which is slow.
gm_command_walk() {
    gm_wary=$1 gm_unwanted=$2
    shift 2
    find "$@" -type d \( $gm_unwanted \) -prune -o \
        \( -type d ! -perm -500 -exec chmod u+rx {} \; -o \
        -type f ! -perm -400 -exec chmod u+r {} \; \) -false -o \
        "$gm_wary" -exec sh "$gm_self" refuse {} \; -prune -o \
        \( -type d -o -type l -o -type f -size -2049 \) -print0 -o -exec sh "$gm_self" describe {} +
}

# Succeeds, having named it as left, if this cannot be read.
gm_command_refuse() {
    if [ -f "$1" ]; then
        ! cat "$1" >/dev/null || return
    else
        [ ! -h "$1" ] && { [ ! -d "$1" ] || [ ! -r "$1" ] || [ ! -x "$1" ]; } || return
    fi
    printf '0 left %s\0\0' "$1" >&4
}

gm_command_describe() {
    for gm_file; do
        if [ -f "$gm_file" ]; then
            gm_mode=$(ls -ldL "$gm_file") && gm_size=$(wc -c <"$gm_file") || return
            gm_mode=${gm_mode%% *},$(date -r "$gm_file" +%s.%N)
            printf '%s %s %s\0%s\0' $((gm_size)) "$gm_mode" "$gm_file" "$PWD"
        else
            printf '0 left %s\0\0' "$gm_file"
        fi >&4 || return
    done
}

# Print a line for each thing under these paths, which begin with `.//./`. A file's has its size.
gm_command_weigh() {
    find "$@" -type d \( $gm_caches \) -prune -o -type d ! -perm -500 -exec chmod u+rx {} \; -false -o \
        -type f -exec ls -ldn {} + -o -print
}

# From those lines, print "BYTES kept,FILES NAME" for each entry at the top that does not fit in BYTES and FILES
# when the smallest are taken first. A slash stands for a line break in NAME: gm_excess BYTES FILES
gm_excess() {
    # No name holds `//`, so a line without it goes on with a name.
    awk -v B="$1" -v F="$2" '
        function count() { sub(/\/.*/, "", name); gsub(/\n/, "/", name); bytes[name] += size; files[name]++ }
        !index($0, "//") { name = name "\n" $0; next }
        { if (NR > 1) count(); size = /^-/ ? $5 : 0; name = substr($0, index($0, "//") + 4) }
        END {
            if (NR) count()
            for (name in files) {
                share = bytes[name] / B > files[name] / F ? bytes[name] / B : files[name] / F
                printf "%.12f %.0f %d %s\n", share, bytes[name], files[name], name
            }
        }' | sort -n | awk -v B="$1" -v F="$2" '
        $2 <= B + 0 && $3 <= F + 0 { B -= $2; F -= $3; next }
        { sub(/^[^ ]* /, ""); sub(/ /, " kept,"); print }'
}

gm_as_records() {
    sed G | tr '/\n' '\n\0'
}

# Move what does not fit in the budget to kept/, less caches and unchanged inputs, and list it in `excess`.
gm_set_aside() {
    gm_changes .//. -exec sh "$gm_self" weigh {} + | gm_excess $gm_budget >"$gm_run/excess" || return
    [ -s "$gm_run/excess" ] || return 0
    mkdir "$gm_run/kept" && cut -d ' ' -f 3- "$gm_run/excess" | tr '/\n' '\n\0' |
        xargs -0 sh -c 'for name; do
                [ -h "$name" ] || [ ! -d "$name" ] || [ -w "$name" ] || chmod u+w "./$name"
            done
            mv -- "$@" "$0"' "$gm_run/kept" || return
    (
        cd "$gm_run/kept" || exit
        gm_changes . -o ! -type d -exec rm -f {} +
        find . -type d \( $gm_caches \) -prune -exec rm -rf {} +
    )
    return 0
}

gm_take_back() {
    true >"$gm_run/excess" || return
    [ ! -d "$gm_run/kept" ] || {
        find "$gm_run/kept" -mindepth 1 -prune -exec sh -c 'mv "$@" "$0"' "$gm_work" {} + &&
            rmdir "$gm_run/kept"
    }
}

# False if the lists are too short to pass BYTES or FILES. A path takes 4 bytes, and a small file at most 1 MiB.
gm_may_exceed() {
    [ ! -s "$gm_run/large" ] || return 0
    [ -s "$gm_run/small" ] && gm_size=$(($(wc -c <"$gm_run/small") / 4)) &&
        { [ $((gm_size << 20)) -gt "$1" ] || [ "$gm_size" -gt "$2" ]; }
}

# gm_write_lists WARY all | gm_write_lists WARY these NAME...
gm_write_lists() {
    gm_wary=$1 gm_lacking=
    shift
    gm_list "$@" >"$gm_run/small" 4>"$gm_run/large" || return
    # A gateway keeps no sandbox in which a misspelt name could be put right later.
    case ${gm_lacking:+lacking},$gm_at_gateway,$gm_directory,$gm_result, in
        lacking,yes,,exit=0,*) gm_list all >>"$gm_run/small" 4>>"$gm_run/large" ;;
    esac
}

gm_write_pack() {
    gm_aside_records >>"$gm_run/large" || return
    [ ! -s "$gm_run/excess" ] || gm_as_records <"$gm_run/excess" >>"$gm_run/large" || return
    [ -s "$gm_run/small" ] || { true >"$gm_run/pack.tar"; return; }
    tar -cf "$gm_run/pack.tar" --format=posix --no-recursion --null -T "$gm_run/small"
}

gm_gather() {
    gm_write_lists -false "$@"
    gm_status=$?
    if [ "$1" = all ] && [ -n "$gm_budget" ] && { [ $gm_status != 0 ] || gm_may_exceed $gm_budget; }; then
        gm_set_aside || gm_take_back || return
        gm_write_lists -false "$@"
        gm_status=$?
    fi
    [ $gm_status = 0 ] && gm_write_pack && return
    # Twice, since a process that outlives the program may change the sandbox under us.
    { gm_write_lists -true "$@" && gm_write_pack; } || { gm_write_lists -true "$@" && gm_write_pack; }
}

# Print the sizes of stdout, stderr, pack.tar and large, or nothing if they cannot all be written.
gm_pack() {
    gm_plain_tools
    { [ -r "$gm_work" ] && [ -w "$gm_work" ] && [ -x "$gm_work" ]; } ||
        { mkdir -p "$gm_work" && chmod 700 "$gm_work"; }
    cd "$gm_home" && cd "${gm_directory:-$gm_work}" || return
    true >"$gm_run/asked" && true >>"$gm_run/stdout" && true >>"$gm_run/stderr" || return
    [ "$1" != all ] || gm_take_from_above || return
    if [ -z "$gm_stays" ]; then gm_take_back; elif [ "$*" != these ]; then gm_stay; fi || return
    gm_gather "$@" || return
    [ -n "$gm_lacking" ] || printf '%s\0' "$@" >"$gm_run/asked"
    # shellcheck disable=SC2046
    cd "$gm_run" && set -- $(wc -c stdout stderr pack.tar large) && set -- "$1:$3:$5:$7" &&
        echo "$1" >sizes && echo "$1"
}

# Once the job has ended, the same request gets the same answer. Or what a purge had left would pass for all.
gm_command_pack() {
    gm_open "$1" "$2" || return
    shift 2
    for gm_state in "$gm_attempt"/done,*; do
        [ -e "$gm_state" ] && [ -s "$gm_run/sizes" ] && printf '%s\0' "$@" | cmp -s - "$gm_run/asked" &&
            exec cat "$gm_run/sizes"
    done
    gm_pack "$@"
}

gm_command_list() {
    gm_plain_tools
    gm_run=${gm_self%/*} gm_wary=$1
    shift
    gm_write_lists "$gm_wary" these "$@" || return
    [ -z "$gm_lacking" ] || { printf '%s is not among them\n' "$gm_lacking" >&2 && return 1; }
    wc -c <"$gm_run/small" && wc -c <"$gm_run/large"
}

gm_command_measure() {
    gm_plain_tools
    gm_command_weigh .//. -mindepth 1 | gm_excess 0.5 0.5 | gm_as_records
}
