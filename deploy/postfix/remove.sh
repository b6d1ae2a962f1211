#!/bin/sh
# Reverts the recipes that you name, and keeps all other settings: `remove.sh milter digest listener`.
# Then run `postfix reload`. Turn trust_results off before you remove `listener`.
set -euf

# Removes the entry that matches the regular expression $2 from the list $1 in main.cf.
remove_entry() {
    current_value=$(postconf -h "$1")
    new_value=$(printf '%s\n' "$current_value" | sed -E "s#[, ]*$2##; s/^[, ]+//")
    [ "$new_value" != "$current_value" ] || return 0
    if [ -n "$new_value" ]; then postconf -e "$1 = $new_value"; else postconf -X "$1"; fi
}

for recipe; do
    case $recipe in
    milter)
        milter=inet:127.0.0.1:${MILTER_PORT:-10027}
        remove_entry smtpd_milters "(\{ *${milter}[^}]*\}|$milter)"
        for service in $(postconf -P | grep -F '$mailfilter_milter' | cut -d ' ' -f 1); do
            postconf -P "$service=$(postconf -Ph "$service" | sed -E 's/,?\$mailfilter_milter//; s/^,//')"
        done
        ! postconf -n 2>&1 | grep -q mailfilter_milter || postconf -X mailfilter_milter ;;
    digest) postconf -MX "127.0.0.1:${DIGEST_PORT:-10031}/inet" ;;
    listener)
        postconf -MX "127.0.0.1:${RELAY_PORT:-10026}/inet" mailfilter-cleanup/unix
        remove_entry header_checks 'regexp:[^, ]*/mailfilter_header_checks'
        [ "$(postconf -h nested_header_checks)" != "$(postconf -h header_checks)" ] || postconf -X nested_header_checks ;;
    *) echo "unknown recipe $recipe; expected milter, digest or listener" >&2; exit 1 ;;
    esac
done
