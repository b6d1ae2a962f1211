"""Plans `init` for root: the service, its settings, and the recipes that fit the installed mail servers.

The mail server is connected last, once the daemon is listening. Raises MailfilterError if no safe plan exists.
"""

import glob
import pwd
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mailfilter.config.loading import load_settings
from mailfilter.config.settings import Settings
from mailfilter.errors import MailfilterError
from mailfilter.setup import dovecot, postfix, service
from mailfilter.setup.config_file import build_settings_step
from mailfilter.setup.domains import find_exim, list_server_domains
from mailfilter.setup.plan import Plan

# Outside the daemon's home, because root restores files from it and the daemon's user must not be able to edit it.
JOURNAL_PATH = Path("/var/lib/mailfilter-init/journal.json")


def build_server_plan(requested_values: Mapping[str, Any]) -> Plan:
    """`requested_values` may have `dns_resolver`, which replaces the setting, and `local_domains`, which extend it."""
    plan, settings = Plan(), load_settings(service.SITE_HOME, environ={})
    postfix_config, has_dovecot = postfix.load_postfix_config(), dovecot.is_dovecot_installed()
    mail_server = "postfix" if postfix_config else "exim" if find_exim() else None

    patterns = [service.DEFAULT_MAILBOXES, *(dovecot.list_mailbox_patterns() if has_dovecot else ())]
    patterns = [pattern for pattern in dict.fromkeys(patterns) if glob.glob(pattern)]
    service.add_installation_steps(plan, patterns)
    if not patterns and plan.steps and service.is_systemd_running():
        plan.notes.append(
            "No Maildir was found. Set MAILBOXES for nightly training: `systemctl edit mailfilter-nightly`."
        )

    addresses: dict[str, Any] = postfix.choose_addresses(postfix_config, settings) if postfix_config else {}
    values: dict[str, object] = {name: str(address) for name, address in addresses.items()}
    domains = _collect_domains(plan, mail_server, settings, requested_values.get("local_domains", ()))
    if not set(domains) <= set(settings.local_domains):
        values["local_domains"] = domains
    if (resolver := requested_values.get("dns_resolver", settings.dns_resolver or "system")) != settings.dns_resolver:
        values["dns_resolver"] = resolver
    if values:
        plan.steps.append(build_settings_step(service.SITE_HOME, values))
    service.add_start_step(plan)

    if has_dovecot:
        _add_dovecot_steps(plan, must_filter=not postfix_config and not (settings.spamd or settings.lmtp))
    if postfix_config:
        postfix.add_recipe_step(plan, postfix_config, replace(settings, **addresses))
    elif mail_server and not settings.spamd:
        plan.notes.append("init does not edit Exim's configuration. To filter during SMTP, follow docs/exim.md.")
    elif not mail_server and not has_dovecot:
        plan.notes.append("Neither Postfix nor Dovecot is configured, so no mail reaches the daemon yet.")
    return plan


def _collect_domains(
    plan: Plan, mail_server: str | None, settings: Settings, requested_domains: tuple[str, ...]
) -> list[str]:
    domains = [*settings.local_domains, *requested_domains]
    try:
        domains += list_server_domains(mail_server, domains) if mail_server else []
    except MailfilterError as error:
        plan.notes.append(f"The mail server's domains are unknown ({str(error).partition(';')[0]}).")
    if not domains:
        plan.notes.append(
            "local_domains stays unset. Run init again with --local-domains and all of the site's domains."
        )
    return list(dict.fromkeys(domains))


def _add_dovecot_steps(plan: Plan, *, must_filter: bool) -> None:
    if "filter" not in dovecot.add_recipe_step(plan, ["junk", "filter", "teach"] if must_filter else ["junk", "teach"]):
        return
    mail_uid = dovecot.read_setting("mail_uid")
    if user := next((user.pw_name for user in pwd.getpwall() if mail_uid in (user.pw_name, str(user.pw_uid))), None):
        service.add_group_member_step(plan, user)
    else:
        plan.notes.append(f"Dovecot tags mail only for Unix users in the group {service.SCORE_GROUP}, so add them.")
