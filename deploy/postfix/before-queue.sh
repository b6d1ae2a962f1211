#!/bin/sh
# Postfix with mailfilter as a proxy before the queue, on port 25. Run listener.sh and this, then `postfix reload`.
# Milters such as OpenDKIM see no message in this setup: if you have any, use one of the other two.
#
# In config.toml:
#     smtp = "127.0.0.1:10025"
#     before_queue = true
#
# While the daemon is down, senders get 451 and try again later, and Postfix tells the postmaster each time.
set -eu

server=smtp/inet
[ -z "$(postconf -M smtpd/pass 2>/dev/null)" ] || server=smtpd/pass # behind postscreen

current_filter=$(postconf -xh content_filter)
case $current_filter in
"" | mailfilter:*) ;;
*) echo "mail on port 25 will no longer pass through $current_filter; to keep that, use milter.sh instead" >&2 ;;
esac

# No speed_adjust: with it, one recipient that the next hop rejects would fail the message for all the others.
postconf -P \
    "$server/smtpd_proxy_filter=127.0.0.1:10025" \
    "$server/smtpd_proxy_options="

# No cleanup server comes before the proxy, so header_checks and body_checks have to run after it.
postconf -P 127.0.0.1:10026/inet/receive_override_options=no_unknown_recipient_checks,no_milters
