"""Reads Postfix's configuration, and plans the recipes in deploy/postfix. Raises MailfilterError."""

import glob
import re
import socket
from pathlib import Path

from mailfilter.config.settings import Settings
from mailfilter.config.values import Address
from mailfilter.errors import MailfilterError
from mailfilter.server.process.validation import get_listen_addresses
from mailfilter.setup.journal import StepData
from mailfilter.setup.plan import Component, Plan, Step
from mailfilter.setup.programs import find_program, run_program, run_recipe
from mailfilter.setup.service import is_systemd_running, wait_for_listener

_LOOPBACK = "127.0.0.1"
_DEFAULT_MILTER_PORT, _DEFAULT_DIGEST_PORT = 10027, 10031
# Follows the ports in the docs, so that it never takes the default of another setting.
_ALTERNATIVE_PORTS = range(10032, 10100)
# The syslog_name that identifies each of our listeners in master.cf.
_REINJECTION_NAME, _DIGEST_NAME = "postfix/mailfilter", "postfix/mailfilter-digest"
_DELIVERY_PARAMETERS = "mailbox_command mailbox_transport local_transport virtual_transport relay_transport".split()
_RECIPE_DESCRIPTIONS = {
    "listener": "a listener for released mail",
    "digest": "a listener that signs digests",
    "milter": "the milter",
}


class PostfixConfig:
    """main.cf and master.cf, with parameters expanded. A service is named as in postconf, such as `smtp/inet`."""

    def __init__(self) -> None:
        self._values = _parse_assignments(run_program("postconf", "-x").stdout + run_program("postconf", "-xP").stdout)
        rows = [line.split() for line in run_program("postconf", "-M").stdout.splitlines()]
        self.commands = {f"{row[0]}/{row[1]}": row[7:] for row in rows}

    def get_value(self, name: str, service: str = "") -> str:
        """Return the parameter `name` as it applies to `service`."""
        return self._values.get(f"{service}/{name}", self._values.get(name, ""))

    def list_incoming_services(self) -> list[str]:
        """Return the SMTP servers on port 25 or behind postscreen or, if there is none, the first that is not ours."""
        services = [
            service
            for service, command in self.commands.items()
            if command[0] == "smtpd" and self.get_value("syslog_name", service) not in (_REINJECTION_NAME, _DIGEST_NAME)
        ]
        return [service for service in services if _get_port(service) == 25] or services[:1]

    def get_incoming_address(self) -> Address:
        service = next(iter(self.list_incoming_services()), "smtp/inet")
        host = service.rpartition("/")[0].rpartition(":")[0] or re.split("[, ]+", self.get_value("inet_interfaces"))[0]
        is_loopback = host in ("all", "loopback-only", "localhost", "0.0.0.0", "")
        return Address(_LOOPBACK if is_loopback else host.strip("[]"), _get_port(service))

    def find_reinjection_service(self) -> str | None:
        return self._find_service(_REINJECTION_NAME)

    def find_digest_service(self) -> str | None:
        return self._find_service(_DIGEST_NAME)

    def find_hook(self, settings: Settings) -> str | None:
        """Return the setting of the daemon's listener that gets all incoming mail: `milter`, `smtp` or `lmtp`."""
        addresses, services = get_listen_addresses(settings), self.list_incoming_services()
        values_by_role = {
            "milter": [self.get_value("smtpd_milters", name) * self.can_use_milters(name) for name in services],
            "smtp": [
                f"{self.get_value('smtpd_proxy_filter', name)} {self.get_value('content_filter', name)}"
                for name in services
            ],
            "lmtp": [self.get_delivery_methods()],
        }
        for role, values in values_by_role.items():
            if role in addresses and values and all(_contains_address(value, addresses[role]) for value in values):
                return role
        return None

    def can_use_milters(self, service: str) -> bool:
        overrides = self.get_value("receive_override_options", service)
        return not self.get_value("smtpd_proxy_filter", service) and "no_milters" not in overrides

    def get_delivery_methods(self) -> str:
        """Return the transports and commands that deliver to mailboxes, as one string to search."""
        return " ".join(map(self.get_value, _DELIVERY_PARAMETERS))

    def list_filter_ports(self) -> set[int]:
        """Return the ports of content filters and proxies, which are taken even while those programs are stopped."""
        values = (value for name, value in self._values.items() if name.endswith(("content_filter", "proxy_filter")))
        return {int(match[1]) for value in values if (match := re.search(r":(\d+)$", value))}

    def _find_service(self, syslog_name: str) -> str | None:
        return next((name for name in self.commands if self.get_value("syslog_name", name) == syslog_name), None)


def load_postfix_config() -> PostfixConfig | None:
    """Return None if Postfix is not installed, or has no main.cf."""
    if not find_program("postconf"):
        return None
    result = run_program("postconf", "-h", "config_directory", check=False)
    return None if result.returncode and "main.cf: No such file" in result.stderr else PostfixConfig()


def is_postfix_running() -> bool:
    """Requires root."""
    return not run_program("postfix", "status", check=False).returncode


def choose_addresses(config: PostfixConfig, settings: Settings) -> dict[str, Address]:
    """Return `relay`, `digest_relay` and `milter`, for those that Postfix's recipes need and `settings` lack.

    Each has the port of our existing listener, or its default port, or an alternative if that one is in use.
    """
    used_ports = {_get_port(service) for service in config.commands} | config.list_filter_ports()
    used_ports |= {address.port for address in get_listen_addresses(settings).values()}

    def choose_address(default_port: int, service: str | None = None) -> Address:
        if service:
            return Address(_LOOPBACK, _get_port(service))
        for port in (default_port, *_ALTERNATIVE_PORTS):
            if port not in used_ports and _can_bind(port):
                used_ports.add(port)
                return Address(_LOOPBACK, port)
        raise MailfilterError(f"port {default_port} and all ports up to {_ALTERNATIVE_PORTS[-1]} are in use")

    addresses, relay = {}, settings.relay
    if (
        relay == Settings.relay
        and (relay := choose_address(relay.port, config.find_reinjection_service())) != settings.relay
    ):
        addresses["relay"] = relay
    if not settings.digest_relay and (config.find_reinjection_service() or _needs_listener(config, relay)):
        addresses["digest_relay"] = choose_address(_DEFAULT_DIGEST_PORT, config.find_digest_service())
    if not settings.milter and not config.find_hook(settings):
        addresses["milter"] = choose_address(_DEFAULT_MILTER_PORT)
    return addresses


def add_recipe_step(plan: Plan, config: PostfixConfig, settings: Settings) -> None:
    """Add the step that applies the missing recipes. `settings` must include the result of `choose_addresses`."""
    recipes, variables, milter = [], {}, None
    if reinjection_service := config.find_reinjection_service():
        variables["RELAY_PORT"] = str(_get_port(reinjection_service))
    elif _needs_listener(config, settings.relay):
        recipes.append("listener")
        variables["RELAY_PORT"] = str(settings.relay.port)
    if variables and settings.digest_relay and _needs_listener(config, settings.digest_relay):
        recipes.append("digest")
        variables["DIGEST_PORT"] = str(settings.digest_relay.port)
    if not config.find_hook(settings):
        milter = _require_usable_milter(config, settings)
        recipes.append("milter")
        variables["MILTER_PORT"] = str(milter.port)
        if not is_systemd_running():  # nothing restarts the daemon, so deferred mail could expire
            variables["DEFAULT_ACTION"] = "accept"
            plan.notes.append("While the daemon is down, Postfix will deliver mail unfiltered.")
    if not is_postfix_running():
        plan.notes.append("Postfix is not running, and init does not start it.")
    if not recipes:
        return

    def apply_recipes() -> str:
        if milter:
            wait_for_listener(milter)
        return "".join(run_recipe(f"postfix/{recipe}.sh", **variables).stderr for recipe in recipes)

    directory = config.get_value("config_directory")
    patterns = [glob.escape(f"{directory}/{name}") for name in ("main.cf", "master.cf", "mailfilter_header_checks")]
    description = f"Add to Postfix, in {directory}: {', '.join(_RECIPE_DESCRIPTIONS[recipe] for recipe in recipes)}"
    plan.steps.append(Step(POSTFIX, description, apply_recipes, patterns, {"recipes": recipes, "variables": variables}))


def _require_usable_milter(config: PostfixConfig, settings: Settings) -> Address:
    if not (services := config.list_incoming_services()):
        raise MailfilterError("Postfix has no SMTP server in master.cf, so it receives no mail to filter")
    if not all(map(config.can_use_milters, services)):
        raise MailfilterError(
            "Postfix runs no milter on port 25, because of smtpd_proxy_filter or no_milters; "
            "remove that, or follow a proxy recipe in docs/postfix.md"
        )
    if not settings.milter or settings.milter.host not in (_LOOPBACK, "localhost", "0.0.0.0"):
        raise MailfilterError(f"milter = {settings.milter} is not on {_LOOPBACK}; unset it, or add it to smtpd_milters")
    return settings.milter


def _needs_listener(config: PostfixConfig, address: Address) -> bool:
    """Return whether `address` is an SMTP port on loopback that neither Postfix nor another program uses."""
    is_defined = address.port in map(_get_port, config.commands)
    return (address.scheme, address.host) == ("smtp", _LOOPBACK) and not is_defined and _can_bind(address.port)


def _can_bind(port: int) -> bool:
    try:
        socket.create_server((_LOOPBACK, port)).close()
    except OSError:
        return False
    return True


def _get_port(service: str) -> int:
    """Return the TCP port of `service`, or 0 if it has none or its name is unknown."""
    name, _, service_type = service.rpartition("/")
    port = name.rpartition(":")[2]
    if service == "smtpd/pass" or (port, service_type) == ("smtp", "inet"):
        return 25
    return int(port) if service_type == "inet" and port.isdecimal() else 0


def _contains_address(value: str, address: Address) -> bool:
    """A Unix socket is matched by its name alone, because Postfix may give the path relative to its chroot."""
    suffix = f"/{Path(address.path).name}" if address.path else f":{address.port}"
    return any(word.endswith(suffix) for word in re.split(r"[\s,{}]+", value))


def _parse_assignments(text: str) -> dict[str, str]:
    assignments = (line.partition("=") for line in text.splitlines())
    return {name.strip(): value.strip() for name, _, value in assignments}


def _check_and_reload(_: StepData) -> None:
    PostfixConfig()  # `postfix check` does not parse master.cf, and reports errors only to syslog or a terminal
    run_program("postfix", "check")
    if is_postfix_running():
        run_program("postfix", "reload")


def _remove_recipes(data: StepData) -> None:
    run_recipe("postfix/remove.sh", *data["recipes"], **data["variables"])


POSTFIX = Component("postfix", _check_and_reload, _remove_recipes)
