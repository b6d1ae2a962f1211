#!/bin/sh
# Adds a listener for digests that runs the site's DKIM signer. Run listener.sh and this, then `postfix reload`.
# The reinjection listener must never sign, because it also carries mail from outside.
#
# In config.toml:
#     digest_relay = "127.0.0.1:10031"
set -eu
listener=127.0.0.1:${DIGEST_PORT:-10031}

# Start from a copy of the reinjection listener, which drops the restrictions of main.cf.
definition=$(postconf -M "127.0.0.1:${RELAY_PORT:-10026}/inet" 2>/dev/null)
[ -n "$definition" ] || { echo "the reinjection listener is missing; run listener.sh first" >&2; exit 1; }
postconf -M "$listener/inet = $listener ${definition#* }"
postconf -PX "$listener/inet/smtpd_milters" "$listener/inet/smtpd_authorized_xforward_hosts"
postconf -P \
    "$listener/inet/syslog_name=postfix/mailfilter-digest" \
    "$listener/inet/receive_override_options=no_unknown_recipient_checks,no_header_body_checks" \
    "$listener/inet/smtpd_relay_restrictions=reject_unauth_destination" \
    "$listener/inet/milter_macro_daemon_name=ORIGINATING"

# Use the milters of the submission port, or else of the sendmail command, or else smtpd_milters.
milters=$(postconf -Ph submission/inet/smtpd_milters 2>/dev/null)
case $(postconf -h non_smtpd_milters) in
"" | *smtpd_milters*) ;;
*) milters=${milters:-'$non_smtpd_milters'} ;;
esac
[ -z "$milters" ] || postconf -P "$listener/inet/smtpd_milters=$milters"
