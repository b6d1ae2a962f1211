"""Definitions shared by the daemon and its clients. Imports only `os`, because the fast path of `filter` uses it."""

import os

DNS_SETTINGS = ("dns_resolver", "dns_timeout", "trusted_forwarders", "ip_blocklists", "domain_blocklists")
# The settings that a client of the daemon may override for its message.
FILTER_SETTINGS = (
    "scorer",
    "threshold",
    "subject_prefix",
    "segmenter",
    "dictionary",
    "socket",
    "allow_senders",
    "block_senders",
    "allow_recipients",
    "block_recipients",
    "protected_names",
    "allow_networks",
    "authserv_id",
    "trust_results",
    "local_domains",
    "shadow",
    *DNS_SETTINGS,
)
# Starts a line that may precede the response to FILTER. It gives the seconds that DNS may add to the client's timeout.
TIMEOUT_EXTENSION_PREFIX = b"Extend-timeout: "
# The number of concurrent requests from one `classify` command.
CLASSIFY_CONNECTION_COUNT = 6
MAX_SOCKET_PATH_LENGTH = 103


def get_private_socket_path(home: str | os.PathLike[str]) -> str:
    return os.path.join(home, "daemon.sock")


class ShortSocketPath:
    """Context manager that returns a path to the socket that fits `sun_path`, using /proc/self/fd if necessary."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fspath(path)
        self._directory_fd = -1

    def __enter__(self) -> str:
        if len(os.fsencode(self._path)) <= MAX_SOCKET_PATH_LENGTH:
            return self._path
        directory, name = os.path.split(self._path)
        self._directory_fd = os.open(directory or ".", os.O_RDONLY | os.O_DIRECTORY)
        return f"/proc/self/fd/{self._directory_fd}/{name}"

    def __exit__(self, *_: object) -> None:
        if self._directory_fd >= 0:
            os.close(self._directory_fd)
