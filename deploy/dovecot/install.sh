#!/bin/sh
# Installs the scripts, and the recipes that you name: `install.sh junk teach`. Then run `doveadm reload`.
# Dovecot 2.3 and 2.4 reject each other's syntax, so run it again after upgrading Dovecot.
# If Dovecot would not start with the recipes, it rolls them back and fails.
# With CHECK_ONLY set, it only checks the version and looks for conflicting settings.
set -eu
umask 022
cd "$(dirname "$0")"
exit_with_error() { echo "$1" >&2; exit 1; }

version=$(dovecot --version)
case $version in
2.3.*) series=2.3 settings=plugin/ extensions='+vnd.dovecot.pipe +vnd.dovecot.filter +special-use' ;;
2.4.*) series=2.4 settings= extensions='vnd.dovecot.pipe vnd.dovecot.filter special-use' ;;
*) exit_with_error "unsupported Dovecot version $version; the recipes are for 2.3 and 2.4" ;;
esac
[ $# -gt 0 ] || exit_with_error "specify one or more recipes: junk, filter, teach"
for recipe; do
    [ -f "$series/$recipe.conf" ] || exit_with_error "unknown recipe $recipe; expected junk, filter or teach"
    # These settings hold one value each, and ours would silently override the site's.
    case $series/$recipe in
    2.3/junk) scalar_settings=sieve_before ;;
    2.3/filter) scalar_settings="sieve_before2 sieve_filter_bin_dir" ;;
    2.3/teach) scalar_settings="imapsieve_mailbox1_before imapsieve_mailbox2_before imapsieve_mailbox3_before sieve_pipe_bin_dir" ;;
    2.4/filter) scalar_settings=sieve_filter_bin_dir ;;
    2.4/teach) scalar_settings=sieve_pipe_bin_dir ;;
    *) scalar_settings= ;;
    esac
    for name in $scalar_settings; do
        case $(doveconf -h "$settings$name" 2>/dev/null) in
        "" | */mailfilter/*) ;;
        *) exit_with_error "$name is already set; remove it, or merge $series/$recipe.conf into your settings by hand" ;;
        esac
    done
done
[ -z "${CHECK_ONLY-}" ] || exit 0

# In 2.3, filter.conf overrides a line of junk.conf, so Dovecot has to read it later.
get_config_path() {
    [ "$1" = junk ] && order=95 || order=96
    echo "/etc/dovecot/conf.d/$order-mailfilter-$1.conf"
}

install -D -m 755 -t /etc/dovecot/mailfilter/bin bin/*
install -D -m 644 -t /etc/dovecot/mailfilter/sieve sieve/*
for recipe; do
    install -m 644 --backup=simple --suffix=.before "$series/$recipe.conf" "$(get_config_path "$recipe")"
done
doveconf -n >/dev/null && accepted=true || accepted=false
for recipe; do
    file=$(get_config_path "$recipe")
    $accepted || rm "$file"
    if [ -e "$file.before" ]; then
        if $accepted; then rm "$file.before"; else mv "$file.before" "$file"; fi
    fi
done
$accepted || exit_with_error "Dovecot rejects its configuration, so the recipes were not installed"

# The mail user cannot save compiled scripts here.
sievec -o "${settings}sieve_plugins=sieve_imapsieve sieve_extprograms" \
    -o "${settings}sieve_global_extensions=$extensions" /etc/dovecot/mailfilter/sieve
