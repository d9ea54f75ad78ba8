# shellcheck shell=sh disable=SC2154,SC1091
# Read by the shell that is about to become the job's program. gm_software is the folder of this file,
# and gm_layer that of the user's own packages, if there are any.
unset PYTHONHOME VIRTUAL_ENV
export CONDA_PREFIX="$gm_software/env" PATH="$gm_software/env/bin:$PATH" PYTHONNOUSERSITE=1
if [ -n "$gm_layer" ]; then
    export PATH="$gm_layer/site/bin:$PATH" PYTHONPATH="$gm_layer/site${PYTHONPATH:+:$PYTHONPATH}"
fi
# Conda packages write their activation scripts for bash, so that runs them, and prints what they changed.
if [ -d "$CONDA_PREFIX/etc/conda/activate.d" ] && gm_bash=$(command -p -v bash); then
    # shellcheck disable=SC2016
    eval "$("$gm_bash" -c 'for name in $(compgen -e); do declare "was_$name=${!name}"; done
        for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$script"; done >/dev/null 2>&1
        for name in $(compgen -e); do
            was=was_$name value=${!name}
            [ "${!was}" = "$value" ] || printf "export %s=%s\n" "$name" "$0${value//$0/$0\"$0\"$0}$0"
        done' "'")"
fi
. "$gm_software/variables.sh"
