#!/bin/sh
# Fills in local_domains from the domains that Postfix accepts mail for: its own, the virtual and the relayed ones.
# Mail from a private address to any other domain counts as outgoing, so run this again whenever you add one.
#
# SQL, LDAP and pattern tables cannot be listed. If you have any, it changes nothing until you specify their domains:
#     domains.sh example.org example.net
set -euf

# A list's entries are separated by commas or spaces, except inside the braces of an inline table.
split_entries() { grep -oE '[^[:space:],{}]+(\{([^{}]|\{[^{}]*\})*\})?' || true; }

list_domains() {
    split_entries | while read -r entry; do
        case $entry in
        !*) ;;
        /*) sed 's/#.*//' "$entry" | list_domains || exit 1 ;;
        \[*) ;;
        *:*)
            if keys=$(postmap -s "${entry#proxy:}" 2>/dev/null); then
                echo "$keys" | awk '$1 ~ /\./ && $1 !~ /@/ { print $1 }'
            elif [ -z "$extra_domains" ]; then
                echo "cannot list $entry; run this again with its domains as arguments, or with any one local domain" >&2
                exit 1
            fi ;;
        *) echo "$entry" ;;
        esac
    done
}

extra_domains=$*
postfix_domains=$(postconf -xh virtual_mailbox_domains virtual_alias_domains relay_domains mydestination | list_domains)

# The filter qualifies a login without a domain with the first domain, and Postfix with myorigin.
origin=$(postconf -xh myorigin | list_domains)
first=$(echo "$postfix_domains" | grep -Fxi "$origin" || true)
[ "$first" != "$(postconf -xh myhostname)" ] || first=
exec "$(dirname "$0")/../set-domains.sh" $first $extra_domains $postfix_domains
