#!/bin/sh
# Installs this checkout in a virtual environment, and links the command `mailfilter`. Run it as root.
# To upgrade, stop the daemon and run it again: it recreates the environment, and does not touch the home directory.
#
# Environment variables:
#     PYTHON          the interpreter (default: that of install-python.sh)
#     EXTRAS          the optional dependencies (default: postgres,web)
#     PREFIX          the virtual environment (default: /opt/mailfilter)
#     BIN_DIRECTORY   the directory for the link (default: /usr/local/bin)
set -eu
umask 022
source_directory=$(cd "$(dirname "$0")/.." && pwd)
prefix=$(realpath -m "${PREFIX:-/opt/mailfilter}")
extras=${EXTRAS-postgres,web}

if [ ! -e "$prefix/pyvenv.cfg" ] && [ -n "$(ls -A "$prefix" 2>/dev/null)" ]; then
    echo "PREFIX=$prefix is neither empty nor a virtual environment, so it was not replaced" >&2
    exit 1
fi
version=$(cat "$source_directory/.python-version")
python=${PYTHON:-$("$source_directory/deploy/install-python.sh" "$version" "$prefix-python")}

# Collect all wheels first, so that a failed download or build leaves the existing installation intact.
build_directory=$(mktemp -d)
trap 'rm -rf "$build_directory"' EXIT
"$python" -m venv "$build_directory/venv"
"$build_directory/venv/bin/pip" wheel --quiet --wheel-dir "$build_directory/wheels" "$source_directory${extras:+[$extras]}"

"$python" -m venv --clear "$prefix"
"$prefix/bin/pip" install --quiet --no-index "$build_directory"/wheels/*.whl
ln -sf "$prefix/bin/mailfilter" "${BIN_DIRECTORY:-/usr/local/bin}/"
