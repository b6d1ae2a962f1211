#!/bin/sh
# Prints the path of the first installed Python that has one of the VERSIONs, in order of preference.
#     find-python.sh [--system] VERSION...
# With --system, which needs root, it accepts only an interpreter that service users can run.
# If there is none, it prints nothing and exits with status 1.
set -euf

is_system=false
if [ "$1" = --system ]; then
    is_system=true
    shift
fi

# Prints the real interpreter behind a shim or a virtual environment. A source build may lack the imported modules.
probe='
import os, sys
assert "%d.%d" % sys.version_info[:2] == sys.argv[1]
import compression.zstd, ensurepip, sqlite3, ssl
print(os.path.realpath(sys.executable))'

can_service_users_run() {
    case $1 in
    /home/* | /root/* | /run/user/*) return 1 ;; # hidden by the units' ProtectHome
    esac
    setpriv --reuid=65534 --regid=65534 --clear-groups "$1" -I -c 'import sqlite3' 2>/dev/null
}

search_path=$PATH:/usr/local/bin:/usr/bin
IFS=:
for version; do
    for directory in $search_path; do
        for name in "python$version" python3; do
            # Without PYENV_VERSION, pyenv's shims would run only the version in .python-version.
            python=$(PYENV_VERSION=$version "$directory/$name" -I -c "$probe" "$version" 2>/dev/null) || continue
            if ! $is_system || can_service_users_run "$python"; then
                echo "$python"
                exit 0
            fi
        done
    done
done
exit 1
