#!/bin/sh
# Unpacks Debian 13's Dovecot 2.4, with its dependencies for running in a chroot, into the directory $1.
# The tests find it through MAILFILTERTEST_DOVECOT. Nothing is installed, and apt's own state is not touched.
set -eu
umask 022
root=$(realpath -m "$1")
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
chmod 755 "$work"
mkdir -p "$root" "$work/lists/partial" "$work/cache"

# Use the same Debian mirror as the system.
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$work/sources.list"
apt() {
    apt-get -qq -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=- \
        -o Dir::State::Lists="$work/lists" -o Dir::State::Status=/dev/null -o Dir::Cache="$work/cache" "$@"
}
apt update
apt install --download-only --no-install-recommends dovecot-imapd dovecot-sieve dash coreutils login
for package in "$work"/cache/archives/*.deb; do
    dpkg-deb --extract "$package" "$root"
done
for directory in bin sbin lib lib64; do
    ln -sfn usr/$directory "$root/$directory"
done
