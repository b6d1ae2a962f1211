#!/bin/sh
# Postfix with mailfilter as a milter, after any milters that you have. Run listener.sh and this, then `postfix reload`.
#
# In config.toml:
#     milter = "127.0.0.1:10027"
#
# While the daemon is down, senders get 451 and try again later. With default_action=accept, their mail is
# delivered unfiltered instead. That is milter_default_action, for this milter alone.
set -euf
milter=inet:127.0.0.1:${MILTER_PORT:-10027}
default_action=tempfail
entry="{ $milter, default_action=${DEFAULT_ACTION:-$default_action} }"

other_milters=$(postconf -h smtpd_milters | sed -E "s/[, ]*\{ *${milter}[^}]*\}//; s/^[, ]+//")
postconf -e "smtpd_milters = ${other_milters:+$other_milters, }$entry"

# Port 25 may override that list in master.cf, where a value cannot contain spaces.
for service in $(postconf -P | grep -E '^(([^ ]*:)?(smtp|25)/inet|smtpd/pass)/smtpd_milters ' | cut -d ' ' -f 1); do
    other_milters=$(postconf -Ph "$service" | sed -E 's/,?\$mailfilter_milter//')
    postconf -P "$service=${other_milters:+$other_milters,}\$mailfilter_milter"
    postconf -e "mailfilter_milter = $entry"
done
