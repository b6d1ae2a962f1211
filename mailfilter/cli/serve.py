"""The `serve` command: runs the daemon. Raises ConfigError if `web` is set and its libraries are missing."""

import argparse
from typing import TYPE_CHECKING

from mailfilter.cli.options import configure_command, load_command_settings
from mailfilter.errors import ConfigError

if TYPE_CHECKING:
    from socket import socket

    from mailfilter.config.settings import Settings

_WEB_LIBRARIES = ("starlette", "uvicorn", "python_multipart")
_SERVE_SETTINGS = """
    smtp lmtp milter spamd spamd_teach relay networks metrics score_socket score_group teach_socket teach_group
    scorer threshold segmenter dictionary subject_prefix spam_action action_threshold redirect_to before_queue
    divert_authenticated allow_senders block_senders allow_recipients block_recipients allow_networks authserv_id
    local_domains shadow web web_url history_days memory_limit trust_results outbound_limit protected_names
    milter_trusts_results database ledger_limit quarantine_limit
    dns_resolver dns_timeout trusted_forwarders ip_blocklists domain_blocklists popular_domains_file
    workers max_size max_connections max_recipients idle_timeout relay_timeout
"""


def define_serve(parser: argparse.ArgumentParser) -> None:
    configure_command(
        parser,
        _run_serve,
        "mailfilter serve --smtp 127.0.0.1:10025 --relay 127.0.0.1:10026",
        "mailfilter serve --milter 127.0.0.1:10027 --spam-action quarantine",
        "mailfilter serve --lmtp 127.0.0.1:10024 --relay lmtp:unix:/run/dovecot/lmtp",
        "mailfilter serve --milter 127.0.0.1:10027 --web 127.0.0.1:8025",
        settings=_SERVE_SETTINGS,
    )


def _run_serve(args: argparse.Namespace) -> None:
    from mailfilter.server.process.daemon import Daemon

    Daemon(lambda: _load_serve_settings(args), _serve_web).run()


def _load_serve_settings(args: argparse.Namespace) -> Settings:
    from importlib.util import find_spec

    settings = load_command_settings(args)
    if settings.web and (missing := [name for name in _WEB_LIBRARIES if not find_spec(name)]):
        raise ConfigError(f"the web pages need {', '.join(missing)}; install mailfilter with its `web` extra")
    return settings


def _serve_web(settings: Settings, sockets: list[socket], parent_pipe_fd: int) -> None:
    """Run the web server. The import is deferred so that only the web process loads its libraries."""
    from importlib import import_module

    import_module("mailfilter.web.serve").run_web_server(settings, sockets, parent_pipe_fd)
