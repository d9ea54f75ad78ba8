#!/bin/sh
# Installs a kit, in the folder that is to hold the result.
#
#   install.sh environment          make env/ from kit/, whose source distributions become wheels
#   install.sh finish               remove all of kit/ that later steps do not need
#   install.sh packages FOLDER...   install the user's own packages in site/
set -eu
here=$PWD
unset PYTHONHOME PYTHONPATH VIRTUAL_ENV CONDA_PREFIX CONDA_PKGS_DIRS UV_CONSTRAINT UV_OVERRIDE
export PYTHONNOUSERSITE=1 UV_NO_CONFIG=1 UV_NO_PROGRESS=1 UV_NO_WRAP=1 UV_PYTHON_DOWNLOADS=never NO_COLOR=1
export UV_CACHE_DIR="$here/cache" UV_LINK_MODE=hardlink

# The end of the log becomes the reason for a hold. So this leaves out uv's closing advice, the frames of
# tracebacks, the rest of long commands, and the name of this folder, which differs from job to job.
shorten() {
    indent=none
    while IFS= read -r line; do
        case $line in
        "$indent "* | hint:* | *' hint:'*) continue ;;
        *'File "'*'", line '*) indent=${line%%File*} && continue ;;
        *"$here/"*) line=${line%%"$here/"*}${line#*"$here/"} ;;
        esac
        indent=none
        printf '%.200s\n' "$line"
    done
}

uv() {
    rm -f failed
    { "$env/bin/uv" "$@" 2>&1 || true >failed; } | tee said | shorten
    [ -e failed ] || return 0
    # A compiler's first error is the cause, and may be far from the end.
    sed -nE '/^ *[^ ]+:[0-9]+: (fatal )?error: /{s/^ */first error: /p;q;}' said | shorten
    return 1
}

# A build may ask for tools that its pyproject.toml does not name. Only an index can supply those.
build() {
    links=$1
    shift
    set -- "$@" --python "$env/bin/python" --find-links "$links"
    uv "$@" --no-index --offline && return
    grep -q 'not found in the provided package locations' said && UV_HTTP_RETRIES=0 uv "$@"
}

use() {
    env=$1/env
    export PATH="$env/bin:$PATH"
}

environment() {
    use "$here"
    gzip -dc <kit/micromamba.gz >micromamba
    chmod 700 micromamba
    { echo @EXPLICIT && sed 's|^|./kit/conda/|' kit/order; } >explicit.txt
    echo "installing $(($(wc -l <kit/order))) conda packages"
    HOME=$here/cache XDG_CACHE_HOME=$here/cache ./micromamba create --yes --quiet --no-rc --no-env --offline \
        --no-pyc --root-prefix "$here/cache" --prefix "$env" --file explicit.txt
    for source in kit/sources/*; do
        [ -e "$source" ] || continue
        echo "building ${source##*/}"
        build kit/build build --wheel --out-dir kit/wheels "$source"
        rm "$source"
    done
    set -- kit/wheels/*.whl
    [ ! -e "$1" ] || uv pip install --python "$env/bin/python" --no-index --offline --no-deps "$@"
}

finish() {
    cp -RL kit/build kit/install.sh kit/activate.sh kit/variables.sh .
    rm -rf kit cache micromamba explicit.txt said
}

# A build writes in the folder that it builds, and what it leaves must not count as the job's output.
packages() {
    use "${0%/*}"
    # A snapshot has no version control from which to tell a version.
    export SETUPTOOLS_SCM_PRETEND_VERSION="${SETUPTOOLS_SCM_PRETEND_VERSION:-0+snapshot}"
    export PDM_BUILD_SCM_VERSION="${PDM_BUILD_SCM_VERSION:-0+snapshot}"
    for folder; do
        cp -R "$folder/." source
        rm -rf source/build/lib*
        build "${0%/*}/build" pip install --no-deps --no-sources --target site ./source
        rm -rf source
    done
    rm -rf cache said
}

"$@"
