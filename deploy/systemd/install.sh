#!/bin/sh
# Creates the user, the groups, the home directory and the units for /usr/local/bin/mailfilter. Run it as root.
# It starts nothing, and running it again keeps your config.toml.
set -eu
umask 022
cd "$(dirname "$0")"

install -D -m 644 sysusers.conf /etc/sysusers.d/mailfilter.conf
systemd-sysusers mailfilter.conf

setpriv --reuid=mailfilter --regid=mailfilter --clear-groups /usr/local/bin/mailfilter --version >/dev/null || {
    echo "the user mailfilter cannot run /usr/local/bin/mailfilter: install it with deploy/install-program.sh" >&2
    exit 1
}

home=/var/lib/mailfilter
install -d -o mailfilter -g mailfilter -m 700 $home
[ -e $home/config.toml ] || install -o mailfilter -g mailfilter -m 600 ../config.toml $home

install -m 644 mailfilter.service mailfilter-nightly.* mailfilter-digest.* /etc/systemd/system
for service in mailfilter mailfilter-nightly mailfilter-digest; do
    install -D -m 644 sandbox.conf /etc/systemd/system/$service.service.d/10-sandbox.conf
done

# Root's own commands should act on the daemon's home, under sudo and cron too.
root_home=$HOME/.local/share/mailfilter
mkdir -p "${root_home%/*}"
[ -e "$root_home" ] || ln -s $home "$root_home"
[ "$root_home" -ef $home ] || echo "$root_home is a different home directory: pass --home $home to root's commands" >&2
