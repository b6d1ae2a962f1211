"""Checks each part of the mail path, and changes no configuration. A failing check is a finding, not an exception."""

import asyncio
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

from mailfilter.app.status import get_status
from mailfilter.authentication.diagnostics import check_dmarc_policies, check_dns
from mailfilter.config.settings import Settings
from mailfilter.config.values import Address
from mailfilter.delivery.next_hop import NextHop
from mailfilter.engine import Filter
from mailfilter.errors import MailfilterError
from mailfilter.policy.direction import is_local_address
from mailfilter.server.process.validation import get_listen_addresses, validate_daemon_settings
from mailfilter.setup import dovecot, postfix, service, user_plan
from mailfilter.setup.domains import find_exim, list_server_domains
from mailfilter.setup.findings import Finding
from mailfilter.setup.probe import run_probe
from mailfilter.setup.programs import find_program, run_program
from mailfilter.store.daemon_lock import is_daemon_running

_NEXT_HOP_TIMEOUT = 5
_INIT_REMEDY = "Run `mailfilter init` as root."


def run_checks(settings: Settings, probe_recipient: str | None = None) -> Iterator[Finding]:
    """Check a server if this is root or the home has a daemon or a listener, and otherwise one user's setup."""
    doctor = _Doctor(settings)
    checks: dict[str, Callable[[], Iterator[Finding]]]
    if doctor.is_server:
        checks = {
            "daemon": doctor.check_daemon,
            "hook": doctor.check_hook,
            "next_hop": doctor.check_next_hops,
            "dovecot": doctor.check_dovecot,
            "domains": doctor.check_domains,
        }
    else:
        checks = {"hook": doctor.check_delivery_rule}
    checks |= {"resolver": doctor.check_dns, "training": doctor.check_training}
    if probe_recipient:
        checks["send"] = lambda: run_probe(settings, doctor.postfix_config, probe_recipient)
    for name, run_check in checks.items():
        try:
            yield from run_check()
        except (MailfilterError, OSError) as error:
            yield Finding(name, "error", f"The check failed: {error}.", "Correct that, and run doctor again.")


class _Doctor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._is_root = os.geteuid() == 0
        self._has_listener = any((settings.smtp, settings.lmtp, settings.milter, settings.spamd, settings.score_socket))
        has_rule = any(
            user_plan.contains_command(user_plan.read_rules(name), "filter") for name in user_plan.RULE_FILE_NAMES
        )
        self.is_server = self._has_listener or (not has_rule and (self._is_root or is_daemon_running(settings.home)))

    @cached_property
    def postfix_config(self) -> postfix.PostfixConfig | None:
        return postfix.load_postfix_config()

    def check_daemon(self) -> Iterator[Finding]:
        for warning in validate_daemon_settings(self._settings):
            yield Finding("daemon", "warning", f"{warning}.", "Correct config.toml, and reload the daemon.")
        log_hint = service.get_log_hint()
        if not is_daemon_running(self._settings.home):
            remedy = f"Start it with `mailfilter init` or `mailfilter serve`. If it exited, see {log_hint}."
            yield Finding("daemon", "error", f"No daemon is running on {self._settings.home}.", remedy)
            return
        # Without a listener in the settings, the daemon may have been given its addresses as flags.
        addresses = get_listen_addresses(self._settings) if self._has_listener else {}
        addresses = {role: address for role, address in addresses.items() if self._is_root or not address.path}
        closed = [f"{address} ({role})" for role, address in addresses.items() if not service.is_listening(address)]
        if closed:
            remedy = f"Reload it with `systemctl reload mailfilter` or SIGHUP, and see {log_hint}."
            yield Finding("daemon", "error", f"The daemon does not listen on {', '.join(closed)}.", remedy)
        else:
            yield Finding("daemon", "ok", "The daemon is running.")
        is_site_daemon = self._settings.home.resolve() == service.SITE_HOME.resolve()
        for unit in service.list_disabled_units() if is_site_daemon and service.is_systemd_running() else ():
            yield Finding("daemon", "warning", f"{unit} does not start at boot.", f"Run `systemctl enable {unit}`.")

    def check_hook(self) -> Iterator[Finding]:
        config, settings = self.postfix_config, self._settings
        if config and self._is_root and not postfix.is_postfix_running():
            yield Finding("hook", "error", "Postfix is not running.", "Run `systemctl start postfix`.")
        if config and (role := config.find_hook(settings)):
            yield Finding("hook", "ok", f"Postfix passes incoming mail to the daemon's {role} address.")
        elif settings.spamd and (exim := find_exim()) and self._is_exim_connected(exim, settings.spamd):
            yield Finding("hook", "ok", "Exim's spamd_address is the daemon's.")
        elif self._is_root and dovecot.is_dovecot_installed() and "filter" in dovecot.list_active_recipes():
            yield Finding("hook", "ok", "Dovecot tags mail at delivery.")
        elif (
            config and not settings.milter and any(map(config.get_delivery_methods().count, user_plan.RULE_FILE_NAMES))
        ):
            yield Finding("hook", "warning", "Only users' own procmail or maildrop rules filter mail.", _INIT_REMEDY)
        elif config:
            yield Finding("hook", "error", "Postfix does not pass incoming mail to the daemon.", _INIT_REMEDY)
        elif find_exim():
            yield Finding("hook", "error", "Exim does not pass mail to the daemon.", "Follow docs/exim.md.")
        else:
            remedy = "If the mail server is on another host, check that it connects to the daemon."
            yield Finding("hook", "warning", "Neither Postfix nor Exim is configured on this machine.", remedy)

    def check_next_hops(self) -> Iterator[Finding]:
        config, settings = self.postfix_config, self._settings
        is_proxy = not {"smtp", "lmtp"}.isdisjoint(get_listen_addresses(settings))
        has_quarantine = "quarantine" in settings.get_diverting_actions().values()
        if is_proxy or settings.milter or has_quarantine:
            yield self._check_next_hop("relay", settings.relay, is_required=is_proxy or has_quarantine)
        if settings.digest_relay:
            yield self._check_next_hop("digest_relay", settings.digest_relay, is_required=bool(settings.web_url))
        elif settings.web_url:
            remedy = "Set digest_relay to a port that runs the DKIM signer, as `mailfilter init` does."
            yield Finding("next_hop", "warning", "Digests are sent unsigned.", remedy)
        name = config.find_reinjection_service() if config else None
        if config and name and config.get_value("smtpd_milters", name) and config.can_use_milters(name):
            description = f"Postfix runs milters on {name}, where a DKIM signer would sign mail from outside."
            yield Finding("next_hop", "error", description, "Give that service `-o smtpd_milters=` in master.cf.")

    def check_dovecot(self) -> Iterator[Finding]:
        if not (self._is_root and dovecot.is_dovecot_installed()):
            return
        active_recipes, config = dovecot.list_active_recipes(), self.postfix_config
        missing_purposes = [dovecot.RECIPE_PURPOSES[name] for name in ("junk", "teach") if name not in active_recipes]
        if not dovecot.is_dovecot_running():
            yield Finding("dovecot", "warning", "Dovecot is not running.", "Run `systemctl start dovecot`.")
        elif missing_purposes:
            yield Finding("dovecot", "warning", f"Dovecot does not {' or '.join(missing_purposes)}.", _INIT_REMEDY)
        elif config and not any(word in config.get_delivery_methods() for word in ("lmtp", "dovecot")):
            description = "Postfix does not deliver through Dovecot, so Sieve cannot file spam into Junk."
            yield Finding(
                "dovecot", "warning", description, "Set mailbox_transport or virtual_transport to its LMTP socket."
            )
        else:
            yield Finding("dovecot", "ok", "Dovecot files spam into Junk, and trains on moves.")

    def check_domains(self) -> Iterator[Finding]:
        known_domains = self._settings.local_domains
        if not known_domains:
            description = "local_domains is unset, so the site's own domains are not recognized."
            yield Finding("domains", "warning", description, _INIT_REMEDY)
        elif mail_server := "postfix" if self.postfix_config else "exim" if find_exim() else None:
            domains = list_server_domains(mail_server, known_domains)
            if missing := [domain for domain in domains if not is_local_address(f"user@{domain}", self._settings)]:
                description = f"local_domains lacks {', '.join(missing)}, whose mail is not filtered."
                yield Finding("domains", "error", description, _INIT_REMEDY)
            else:
                yield Finding("domains", "ok", "local_domains has every domain that the mail server can list.")

    def check_delivery_rule(self) -> Iterator[Finding]:
        rules = {name: user_plan.read_rules(name) for name in user_plan.RULE_FILE_NAMES}
        agents = [name for name, text in rules.items() if user_plan.contains_command(text, "filter")]
        crontab = user_plan.read_crontab() if find_program("crontab") else ""
        if agents and all(map(user_plan.is_agent_bypassed, agents)):
            description = f"Postfix does not deliver through {agents[0]}, which has the rule."
            yield Finding("hook", "warning", description, "Run it from ~/.forward or from fetchmail.")
        elif agents or user_plan.contains_command(crontab, "sort"):
            yield Finding("hook", "ok", f"{agents[0] if agents else 'cron'} runs the filter.")
        else:
            remedy = "Run `mailfilter init`, unless you use `sort --watch`. To check the server, run doctor as root."
            yield Finding("hook", "warning", "No procmail or maildrop rule runs the filter.", remedy)

    def check_dns(self) -> Iterator[Finding]:
        settings = self._settings
        problems = check_dns(settings)
        failed_settings = {problem.setting_name for problem in problems}
        if not settings.dns_resolver:
            if self.is_server and not settings.authserv_id:
                yield Finding("resolver", "warning", "dns_resolver is unset, so no sender is verified.", _INIT_REMEDY)
        elif "dns_resolver" not in failed_settings:
            yield Finding("resolver", "ok", f"dns_resolver {settings.dns_resolver} answers.")
            if (settings.ip_blocklists or settings.domain_blocklists) and not problems:
                yield Finding("blocklists", "ok", "Every blocklist passes its RFC 5782 tests.")
            problems += check_dmarc_policies(settings)
        for problem in problems:
            name = problem.setting_name
            check = (
                "blocklists" if name.endswith("blocklists") else "domains" if name == "local_domains" else "resolver"
            )
            yield Finding(check, "error" if problem.is_fault else "warning", problem.description, problem.remedy)

    def check_training(self) -> Iterator[Finding]:
        uses_site_model = any(
            user_plan.SITE_SCORE_SOCKET in user_plan.read_rules(name) for name in user_plan.RULE_FILE_NAMES
        )
        if uses_site_model and not self.is_server:
            if service.is_listening(Address(path=user_plan.SITE_SCORE_SOCKET)):
                yield Finding("training", "ok", "The site's daemon scores your mail.")
            else:
                remedy = f"Ask the admin to start the daemon, and to add you to {service.SCORE_GROUP}."
                yield Finding("training", "error", f"{user_plan.SITE_SCORE_SOCKET} is not reachable.", remedy)
            return
        # `check_dns` reports on DNS, so the status must not repeat those queries.
        status = get_status(Filter(settings=replace(self._settings, dns_resolver="")))
        description = f"{status.ham_count} ham and {status.spam_count} spam are learned."
        advice_items = [advice for advice in status.advice if advice.topic != "dns"]
        for advice in advice_items:
            yield Finding("training", "error" if advice.is_fault else "warning", description, advice.text)
        if not advice_items:
            yield Finding("training", "ok", description)

    @staticmethod
    def _is_exim_connected(exim: str, spamd: Address) -> bool:
        return (spamd.path or str(spamd.port)) in run_program(exim, "-bP", "spamd_address", check=False).stdout

    @staticmethod
    def _check_next_hop(setting_name: str, address: Address, *, is_required: bool) -> Finding:
        async def open_session() -> None:
            next_hop = NextHop(address, _NEXT_HOP_TIMEOUT)
            await next_hop.get_extensions()
            next_hop.close_idle_clients(0)

        try:
            asyncio.run(open_session())
        except MailfilterError as error:
            remedy = f"Start the mail server and run `mailfilter init` as root, or correct {setting_name}."
            return Finding(
                "next_hop", "error" if is_required else "warning", f"{setting_name} {address}: {error}.", remedy
            )
        return Finding("next_hop", "ok", f"{setting_name} {address} answers.")
