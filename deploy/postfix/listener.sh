#!/bin/sh
# Every setup needs this, so run it first. It adds Postfix's reinjection listener, and a rule that removes forged
# Authentication-Results fields. If your verifier signs those with a name other than myhostname, pass it as an argument.
set -eu
listener=127.0.0.1:${RELAY_PORT:-10026}

# Mail is reinjected by the proxy, the milter and `mailfilter quarantine release`. Postfix has accepted it once, so the
# listener runs no filter or milter again, and drops every setting of main.cf that could reject it or rewrite it.
postconf -M "$listener/inet = $listener inet n - n - - smtpd"
for option in \
    syslog_name=postfix/mailfilter \
    content_filter= \
    smtpd_proxy_filter= \
    smtpd_milters= \
    receive_override_options=no_unknown_recipient_checks,no_header_body_checks,no_milters \
    local_header_rewrite_clients= \
    mynetworks=127.0.0.0/8 \
    smtpd_authorized_xforward_hosts=127.0.0.0/8 \
    smtpd_client_event_limit_exceptions=127.0.0.0/8 \
    smtpd_client_restrictions= \
    smtpd_helo_restrictions= \
    smtpd_sender_restrictions= \
    smtpd_relay_restrictions= \
    smtpd_recipient_restrictions=permit_mynetworks,reject \
    smtpd_data_restrictions= \
    smtpd_end_of_data_restrictions= \
    smtpd_reject_unlisted_sender=no \
    smtpd_tls_security_level=none \
    smtpd_upstream_proxy_protocol= \
    smtpd_discard_ehlo_keywords= \
    message_size_limit=0 \
    cleanup_service_name=mailfilter-cleanup
do
    postconf -P "$listener/inet/$option"
done

# The added header fields increase the message size, so a message at the limit on port 25 must not be rejected here.
postconf -M 'mailfilter-cleanup/unix = mailfilter-cleanup unix n - n - 0 cleanup'
postconf -P mailfilter-cleanup/unix/message_size_limit=0

# Results that arrive under this host's name are forged (RFC 8601, 5), and OpenDKIM removes only some of them.
# header_checks run before any milter, so the verifier's own field stays. That of a policy server would not.
if grep -Eqs '^Header_Type *=.*AR' /etc/postfix-policyd-spf-python/policyd-spf.conf /etc/python-policyd-spf/*.conf; then
    echo "policyd-spf writes Authentication-Results, so forged ones are not removed: leave trust_results off" >&2
    exit 0
fi
rules=$(postconf -h config_directory)/mailfilter_header_checks
for name in "$(postconf -xh myhostname)" "$@"; do
    rule="/^Authentication-Results[[:space:]]*:[[:space:]]*$(echo "$name" | sed 's/\./\\./g')[[:space:];(]/ IGNORE"
    grep -Fqsx "$rule" "$rules" || printf '%s\n' "$rule" >>"$rules"
done
chmod 644 "$rules"
current_checks=$(postconf -h header_checks)
case $current_checks in
*"$rules"*) ;;
*)
    # By default the same checks apply to attached messages, where a change would break the DKIM signature.
    [ "$(postconf -h nested_header_checks)" != '$header_checks' ] || postconf -e "nested_header_checks = $current_checks"
    postconf -e "header_checks = regexp:$rules${current_checks:+, $current_checks}" ;;
esac
