#!/bin/sh
# Postfix with mailfilter as a proxy after the queue, on port 25. Run listener.sh and this, then `postfix reload`.
# Spam cannot be rejected here: the bounce would go to a forged sender.
#
# In config.toml:
#     smtp = "127.0.0.1:10025"
#
# While the daemon is down, mail waits in Postfix's queue, for up to maximal_queue_lifetime (five days).
#
# The filter's limits exceed Postfix's defaults: max_size is 64 MB (Postfix: 10), and max_recipients 1,000 (Postfix: 50
# per delivery). If you raise message_size_limit, keep max_size above it. Otherwise soft_bounce defers an oversized
# message instead of bouncing it.
set -eu

server=smtp/inet
[ -z "$(postconf -M smtpd/pass 2>/dev/null)" ] || server=smtpd/pass # behind postscreen

current_filter=$(postconf -xh content_filter)
case $current_filter in
"" | mailfilter:*) ;;
*) echo "mail on port 25 will no longer pass through $current_filter; to keep that, use milter.sh instead" >&2 ;;
esac

# The empty options override main.cf's settings for outgoing mail.
postconf -M 'mailfilter/unix = mailfilter unix - - n - 20 smtp'
for option in \
    soft_bounce=yes \
    smtp_send_xforward_command=yes \
    disable_mime_output_conversion=yes \
    smtp_line_length_limit=0 \
    smtp_bind_address=127.0.0.1 \
    smtp_tls_security_level=none \
    smtp_tls_wrappermode=no \
    smtp_tls_policy_maps= \
    smtp_sasl_auth_enable=no \
    smtp_fallback_relay= \
    smtp_generic_maps= \
    smtp_header_checks= \
    smtp_mime_header_checks= \
    smtp_nested_header_checks= \
    smtp_body_checks=
do
    postconf -P "mailfilter/unix/$option"
done

# Aliases and always_bcc apply once, after the filter.
postconf -P \
    "$server/content_filter=mailfilter:[127.0.0.1]:10025" \
    "$server/receive_override_options=no_address_mappings"
