#!/bin/sh
# Prints the path of a Python of the given VERSION that service users can run. Run it as root.
#     install-python.sh VERSION PREFIX
# If none is installed, it installs conda-forge's build in the directory PREFIX, with micromamba.
set -eu
umask 022
version=$1 prefix=$2

find_python() { PATH=$PATH:$prefix/bin "$(dirname "$0")/find-python.sh" --system "$version"; }

find_python && exit 0
if command -v micromamba >/dev/null; then
    # Copies, because symbolic links would point into root's package cache.
    micromamba create --quiet --yes --always-copy --prefix "$prefix" \
        --override-channels --channel conda-forge "python=$version" >&2
    find_python && exit 0
fi
echo "found no Python $version that service users can run: install one outside /root and /home and add it to PATH," \
    "or install micromamba" >&2
exit 1
