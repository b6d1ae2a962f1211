#!/bin/sh
# Adds domains to local_domains in config.toml, after the existing ones: `set-domains.sh example.org example.net`.
# postfix/domains.sh and exim/domains.sh call it with the mail server's own. Then run `systemctl reload mailfilter`.
# With LIST_ONLY set, it prints its arguments as a normalized list, and does not use config.toml.
set -euf
config=${MAILFILTER_HOME:-/var/lib/mailfilter}/config.toml
key='^[[:blank:]]*local[_-]domains[[:blank:]]*='
table_header='^[[:blank:]]*[[]+[[:blank:]]*[A-Za-z_][A-Za-z_.-]*[[:blank:]]*]'

# Prints config.toml without a byte-order mark or carriage returns.
read_config() { sed "1s/^$(printf '\357\273\277')//" "$config" | tr -d '\r'; }

current_domains=
if [ -z "${LIST_ONLY-}" ]; then
    [ -r "$config" ] || { echo "cannot read $config" >&2; exit 1; }
    current_domains=$(read_config | sed -n "s/$key//p" | sed 's/#.*//')
fi
case $current_domains in
*\[*\]*) ;;
*\[*) echo "$config: put local_domains on one line, and run this again" >&2; exit 1 ;;
esac

# Subdomains, localhost and IP addresses count as local without being listed.
domains=$(echo "$current_domains" "$@" | tr -s "][,\"' \t" '\n' | tr 'A-Z' 'a-z' | sed -E 's/^\*?\.//; s/\.$//' |
    awk '/^[^.@*:\/]+(\.[^.@*:\/]+)*$/ && !/^localhost(\.localdomain)?$|^[0-9.]+$/ && !seen[$0]++ {
        printf "%s\"%s\"", comma, $0; comma = ", "
    }')
[ -n "$domains" ] || { echo "no domain was found or specified, so local_domains stays unset" >&2; exit 1; }

if [ -z "${LIST_ONLY-}" ]; then
    # The setting goes above the first table, since a key below a header such as [[rules]] belongs to that table.
    new_config=$(read_config | awk -v key="$key" -v header="$table_header" -v line="local_domains = [$domains]" '
        !is_written && ($0 ~ key || $0 ~ header) { print line; is_written = 1 }
        $0 !~ key { print }
        END { if (!is_written) print line }')
    # Writing into the file keeps its owner and mode.
    printf '%s\n' "$new_config" >"$config"
fi
echo "local_domains = [$domains]"
