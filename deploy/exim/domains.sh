#!/bin/sh
# Fills in local_domains from Exim's lists local_domains and relay_to_domains. Run it again whenever you add a domain.
#
# Lookups and patterns cannot be listed. If you have any, it changes nothing until you specify their domains:
#     domains.sh example.org example.net
set -euf
exim=$(command -v exim4 || command -v exim)

lists=$("$exim" -bP +local_domains +relay_to_domains)
listed_domains= host=
for entry in $(echo "$lists" | sed -n 's/^domainlist [a-z_]* = //p' | sed 's/! */!/g' | tr : ' '); do
    case $entry in
    @) host=$("$exim" -be '$primary_hostname') ;;
    !* | @\[\]) ;;
    *[\;^+@\$/]* | \*)
        [ $# -gt 0 ] || {
            echo "cannot list $entry; run this again with its domains as arguments, or with any one local domain" >&2
            exit 1
        } ;;
    *) listed_domains="$listed_domains $entry" ;;
    esac
done
exec "$(dirname "$0")/../set-domains.sh" "$@" $listed_domains $host
