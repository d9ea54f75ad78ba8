# shellcheck shell=sh disable=SC2154
# The part of the wrapper that gathers a job's outputs.
#
#   wrapper pack TAG N [all | these NAME...]   gather the outputs of the Nth start again, and print their sizes
#   wrapper describe FILE...          print the size, mode and name of large outputs

# Called once the sandbox is filled.
gm_note_inputs() {
    [ -n "$gm_inputs" ] || { true >"$gm_run/given"; return; }
    cd "$gm_work" || return
    # Whatever has another name, inode or time afterwards is an output. The job file's time lies in the past.
    find . -maxdepth 1 -exec touch -r "$gm_attempt/job" {} + && printf './%s\0' * | gm_inodes >"$gm_run/given"
}

# Print the inode and name of each file that the input names.
gm_inodes() {
    LC_ALL=C QUOTING_STYLE=literal xargs -0 ls -di 2>/dev/null | LC_ALL=C sed 's/^ *//'
}

# Print the paths to gather, each followed by NUL: gm_list all | gm_list these NAME...
gm_list() {
    if [ "$1" = these ]; then
        shift
        for gm_name; do
            if [ -d "./$gm_name" ]; then
                printf './%s/.\0' "$gm_name"
            elif [ -h "./$gm_name" ] && [ -f "./$gm_name" ]; then
                gm_command_describe "./$gm_name" >&4
            elif [ -f "./$gm_name" ]; then
                printf './%s\0' "$gm_name"
            fi
        done
        return
    fi
    # Folders and dotfiles stay behind. Name those that the job made or changed, so that its user is told.
    for gm_name in ./*/ ./.[!.]*; do
        [ -e "$gm_name" ] || continue
        # shellcheck disable=SC3013
        [ "$gm_name" -nt "$gm_attempt/job" ] ||
            [ -n "$(find "${gm_name%/}" -newer "$gm_run/given" | head -n 1)" ] || continue
        printf '0 left %s\0\0' "$gm_name" >&4
    done
    for gm_name in ./*; do
        [ -f "$gm_name" ] || continue
        # shellcheck disable=SC3013
        if [ "$gm_name" -nt "$gm_attempt/job" ] || [ "$gm_name" -ot "$gm_attempt/job" ]; then
            printf '%s\0' "$gm_name"
        else
            printf '%s\0' "$gm_name" >&5
        fi
    done 5>"$gm_run/untouched" || return
    [ -s "$gm_run/untouched" ] || return 0
    gm_inodes <"$gm_run/untouched" | LC_ALL=C grep -vxFf "$gm_run/given" | LC_ALL=C sed 's/^[0-9]* //' |
        LC_ALL=C tr '\n' '\0'
}

# Put folders, links and small files in pack.tar, and list the large files, which are read where they lie.
# Print the sizes of stdout, stderr, pack.tar and that list, or nothing if they cannot all be gathered.
gm_pack() {
    cd "$gm_home" && cd "${gm_directory:-$gm_work}" || return
    true >"$gm_run/pack.tar" && true >>"$gm_run/stdout" && true >>"$gm_run/stderr" || return
    {
        gm_list "$@" >"$gm_run/paths" || return
        if [ -s "$gm_run/paths" ]; then
            # shellcheck disable=SC2016
            xargs -0 sh -c 'exec find "$@" -type f -size +2048 -exec sh "$0" describe {} + \
                -o \( -type f -o -type d -o -type l \) -print0' "$gm_self" <"$gm_run/paths" >"$gm_run/small" &&
                COPYFILE_DISABLE=1 tar -cf "$gm_run/pack.tar" --no-recursion --null -T "$gm_run/small" || return
        fi
    } 4>"$gm_run/large" || return
    # shellcheck disable=SC2046
    cd "$gm_run" && set -- $(wc -c stdout stderr pack.tar large) && echo "$1:$3:$5:$7"
}

gm_command_pack() {
    gm_open "$1" "$2" || return
    shift 2
    gm_pack "$@"
}

gm_command_describe() {
    for gm_file; do
        gm_mode=$(ls -ldL "$gm_file") && gm_size=$(wc -c <"$gm_file") || return
        printf '%s %s %s\0%s\0' $((gm_size)) "${gm_mode%% *}" "$gm_file" "$PWD" >&4 || return
    done
}
