"""Declares each setting once, for its flag, its MAILFILTER_* variable, its key in config.toml and its documentation.

After a change, run `python -m tests.docs.generate` to update docs/configuration.md and deploy/config.toml.
"""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mailfilter.config.protected_names import PROTECTED_NAMES
from mailfilter.config.values import (
    ACTION,
    ADDRESS,
    BOOLEAN,
    DNS_RESOLVER,
    DOMAIN,
    EMAIL_ADDRESS,
    GROUP,
    HOST_NAME,
    LIST_ENTRY,
    NETWORK,
    NEXT_HOP,
    PATH,
    SCORE,
    SIZE,
    SOCKET,
    WEB_URL,
    Address,
    ValueType,
    make_choice_type,
    make_float_type,
    make_integer_type,
    make_list_type,
    make_pattern_type,
)

if TYPE_CHECKING:
    from ipaddress import IPv4Network, IPv6Network

    from mailfilter.config.rules import Rule


def define_setting[T](
    default: T,
    value_type: ValueType,
    description: str,
    *,
    secret: bool = False,
    section: str = "",
    note: str = "",
    example: str | float | list[str] | None = None,
    preset: bool = False,
) -> T:
    """Return the dataclass field of a setting.

    `description` is its help text. A `secret` value is omitted from `repr` and from error messages.

    The other options only affect docs/configuration.md and deploy/config.toml. `section` starts a section with that
    title, and `note` follows the description. `example` is the value in deploy/config.toml of a setting without a
    default, and `preset` enables it there.
    """
    metadata = {
        "value_type": value_type,
        "description": description,
        "secret": secret,
        "section": section,
        "note": note,
        "example": example,
        "preset": preset,
    }
    return field(default=default, repr=not secret, metadata=metadata)


@dataclass(frozen=True, eq=False)
class Settings:
    home: Path

    scorer: str = define_setting(
        "default", make_choice_type("default", "bayes"), "the scoring algorithm", section="Scoring"
    )
    threshold: float = define_setting(
        5.0, SCORE, "the minimum score of spam", note="Raising it gives fewer false positives and more false negatives"
    )
    segmenter: str = define_setting(
        "rjieba",
        make_choice_type("rjieba", "jieba"),
        "the Chinese word segmenter",
        note="`jieba` is the slower original",
    )
    dictionary: Path | None = define_setting(
        None, PATH, "a file of extra Chinese words, in jieba's format", example="words.txt"
    )
    popular_domains_file: Path | None = define_setting(
        None,
        PATH,
        "a list of established domains, to use instead of the packaged one",
        note="One domain per line, or Tranco's CSV",
        example="top-1m.csv",
    )
    subject_prefix: str = define_setting(
        "",
        make_pattern_type("TEXT", "one line of up to 40 characters", ".{0,40}"),
        "text to prepend to the Subject of spam",
        note="It breaks DKIM signatures",
        example="[SPAM]",
    )

    database: str = define_setting(
        "",
        make_pattern_type("URL", "a postgresql:// URL", "(postgres(ql)?://.*)?"),
        "a PostgreSQL database to use instead of SQLite",
        secret=True,
        section="Storage",
        note="Several hosts can share it",
        example="postgresql://mailfilter@db.example.org/mailfilter",
    )
    ledger_limit: int = define_setting(
        250_000, make_integer_type(10, 100_000_000), "the maximum number of training examples in the ledger"
    )
    quarantine_limit: int = define_setting(
        10 << 30, SIZE, "the maximum size of the quarantine, beyond which spam is tagged and delivered"
    )
    history_days: int = define_setting(30, make_integer_type(0, 3650), "the history's retention in days; 0 disables it")

    imap_password_file: Path | None = define_setting(
        None, PATH, "a file that contains the IMAP password", section="IMAP", example="imap-password"
    )
    imap_ca_file: Path | None = define_setting(
        None, PATH, "CA certificates to trust for IMAP, instead of the system's", example="imap-ca.pem"
    )
    imap_token_command: str = define_setting(
        "",
        make_pattern_type("COMMAND", "a shell command", ".*"),
        "a command that prints an OAuth token for IMAP",
        example="oama access me@example.org",
    )

    smtp: Address | None = define_setting(
        None,
        ADDRESS,
        "the SMTP proxy's address; 127.0.0.1:10025 if no mail listener is set",
        section="Listeners",
        note="Enable the listeners that your recipe names",
        example="127.0.0.1:10025",
    )
    lmtp: Address | None = define_setting(
        None,
        ADDRESS,
        "the LMTP proxy's address",
        note='In front of Dovecot, set `relay = "lmtp:unix:/run/dovecot/lmtp"`',
        example="127.0.0.1:10024",
    )
    milter: Address | None = define_setting(
        None, ADDRESS, "the milter's address, for Postfix or Sendmail", example="127.0.0.1:10027"
    )
    spamd: Address | None = define_setting(
        None, ADDRESS, "the spamd address, for spamc, Exim and Haraka", example="127.0.0.1:10028"
    )
    spamd_teach: bool = define_setting(False, BOOLEAN, "allow training (TELL) by any client of the spamd address")
    relay: Address = define_setting(
        Address("127.0.0.1", 10026),
        NEXT_HOP,
        "the next hop for SMTP, LMTP and released mail",
        note="It may also be `lmtp:ADDR` or `maildir:PATH`",
    )
    digest_relay: Address | None = define_setting(
        None, NEXT_HOP, "the next hop for digests, through the DKIM signer; by default relay", example="127.0.0.1:10031"
    )
    networks: tuple[IPv4Network | IPv6Network, ...] = define_setting(
        (), make_list_type(NETWORK), "the mail servers that may connect from beyond loopback", example=["192.0.2.0/24"]
    )
    metrics: Address | None = define_setting(
        None, ADDRESS, "the address for Prometheus metrics and the health check", example="127.0.0.1:10029"
    )
    web: Address | None = define_setting(None, ADDRESS, "the web interface's address", example="127.0.0.1:10030")
    web_url: str = define_setting("", WEB_URL, "the web interface's public URL", example="https://spam.example.org")

    score_socket: Path | None = define_setting(
        None,
        SOCKET,
        "a socket on which score_group may score",
        section="Unix sockets",
        note="It serves procmail, maildrop and Sieve, which run as other users",
        example="/run/mailfilter/score.sock",
        preset=True,
    )
    score_group: str = define_setting(
        "",
        GROUP,
        "the Unix group that may use score_socket",
        note="A change needs a restart",
        example="mailfilter-score",
        preset=True,
    )
    teach_socket: Path | None = define_setting(
        None,
        SOCKET,
        "a socket on which teach_group may train and score",
        example="/run/mailfilter/teach.sock",
        preset=True,
    )
    teach_group: str = define_setting(
        "",
        GROUP,
        "the Unix group that may use teach_socket",
        note="A change needs a restart",
        example="mailfilter-teach",
        preset=True,
    )
    socket: Path | None = define_setting(
        None,
        SOCKET,
        "the daemon socket that `filter` and `train -` connect to",
        note="In a user's own config.toml, it replaces `--socket`",
        example="/run/mailfilter/score.sock",
    )

    local_domains: tuple[str, ...] = define_setting(
        (),
        make_list_type(DOMAIN),
        "the site's own mail domains",
        section="Policy",
        note="Your own clients' mail to other domains is outgoing and unfiltered. Your recipe's `domains.sh` sets it",
        example=["example.org"],
    )
    shadow: bool = define_setting(
        False, BOOLEAN, "score and record mail, but only add X-Mailfilter", note="Use it to compare with another filter"
    )
    spam_action: str = define_setting("tag", ACTION, "the action for spam")
    action_threshold: float | None = define_setting(
        None, SCORE, "the score below which spam is only tagged; by default 15 for reject, otherwise 5", example=10.0
    )
    redirect_to: str = define_setting("", EMAIL_ADDRESS, "the recipient of redirected spam", example="junk@example.org")
    before_queue: bool = define_setting(
        False,
        BOOLEAN,
        "the proxy runs before the queue, so rejecting is safe",
        note="Set it only with `before-queue.sh`",
    )
    divert_authenticated: bool = define_setting(False, BOOLEAN, "apply spam_action to authenticated submissions too")
    outbound_limit: int = define_setting(
        500, make_integer_type(0, 1_000_000_000), "the maximum recipients per login and hour; 0 disables it"
    )

    allow_senders: tuple[str, ...] = define_setting(
        (),
        make_list_type(LIST_ENTRY),
        "the sender allowlist; it needs dns_resolver, allow_networks or authserv_id",
        section="Allowlists, blocklists and authentication",
        note="Senders can be forged, so they must come from those networks or pass DKIM, SPF or DMARC",
        example=["example.com"],
    )
    block_senders: tuple[str, ...] = define_setting(
        (), make_list_type(LIST_ENTRY), "the sender blocklist", example=["offers@example.com", "*.example.net"]
    )
    allow_recipients: tuple[str, ...] = define_setting(
        (), make_list_type(LIST_ENTRY), "the recipient allowlist", example=["abuse@example.org"]
    )
    block_recipients: tuple[str, ...] = define_setting(
        (), make_list_type(LIST_ENTRY), "the recipient blocklist", example=["trap@example.org"]
    )
    protected_names: tuple[str, ...] = define_setting(
        (), PROTECTED_NAMES, "people's names, with their real addresses", example=["Ann Lee <boss@example.org>"]
    )
    allow_networks: tuple[IPv4Network | IPv6Network, ...] = define_setting(
        (),
        make_list_type(NETWORK),
        "the client networks that are trusted for allow_senders and outgoing mail",
        example=["198.51.100.0/24"],
    )
    authserv_id: str = define_setting(
        "", HOST_NAME, "the server name in the site's own Authentication-Results fields", example="mx.example.org"
    )
    milter_trusts_results: bool = define_setting(False, BOOLEAN, "the same as trust_results, for the milter only")
    trust_results: bool = define_setting(
        False,
        BOOLEAN,
        "trust Authentication-Results fields with authserv_id anywhere in the header",
        note="Incoming ones must be removed first, as Postfix's `listener.sh` arranges",
    )

    dns_resolver: str = define_setting(
        "",
        DNS_RESOLVER,
        "the resolver for SPF, DKIM, DMARC, ARC and DNS blocklists, or `system`",
        section="DNS",
        note="Unset, nothing is looked up",
        example="127.0.0.1:53",
    )
    dns_timeout: float = define_setting(
        3.0, make_float_type(0.05, 20), "the total timeout for one message's DNS queries, in seconds"
    )
    trusted_forwarders: tuple[str, ...] = define_setting(
        (), make_list_type(DOMAIN), "the domains whose ARC seals are trusted", example=["lists.example.com"]
    )
    ip_blocklists: tuple[str, ...] = define_setting(
        (), make_list_type(DOMAIN), "DNS zones that list clients", secret=True, example=["zen.spamhaus.org"]
    )
    domain_blocklists: tuple[str, ...] = define_setting(
        (),
        make_list_type(DOMAIN),
        "DNS zones that list senders' and links' domains",
        secret=True,
        example=["dbl.spamhaus.org"],
    )

    workers: int = define_setting(
        0, make_integer_type(0, 256), "the number of scoring processes; 0 selects it by core count", section="Limits"
    )
    max_size: int = define_setting(
        64 << 20,
        SIZE,
        "the maximum message size that the daemon accepts",
        note="Keep it above the mail server's limit, such as Postfix's `message_size_limit`",
    )
    memory_limit: int = define_setting(
        1 << 30, SIZE, "the memory for messages in flight, over all workers and listeners"
    )
    max_connections: int = define_setting(
        1000, make_integer_type(1, 100_000), "the maximum number of concurrent connections"
    )
    max_recipients: int = define_setting(
        1000, make_integer_type(1, 100_000), "the maximum number of recipients per transaction"
    )
    idle_timeout: float = define_setting(
        600.0, make_float_type(0.1, 86400), "the timeout for an idle client, in seconds"
    )
    relay_timeout: float = define_setting(
        75.0,
        make_float_type(0.1, 600),
        "the timeout for the next hop or the quarantine, in seconds",
        note="Keep it below the 100 that Postfix waits for a proxy",
    )

    # The [[rules]] tables of config.toml. They have no flag or variable.
    rules: tuple[Rule, ...] = field(default=(), repr=False)

    def get_diverting_actions(self) -> dict[str, str]:
        """Return each configured action other than `tag`, by the name of its key for error messages."""
        actions = {"spam_action": self.spam_action} | {f"rule {rule.name}: action": rule.action for rule in self.rules}
        return {key: action for key, action in actions.items() if action and action != "tag"}


SETTING_FIELDS: dict[str, Any] = {setting.name: setting for setting in fields(Settings) if setting.metadata}
