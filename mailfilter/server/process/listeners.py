"""Opens the daemon's listening sockets and sets their ownership. Every failure raises MailfilterError."""

import contextlib
import errno
import os
import socket
import stat

from mailfilter.config.settings import Settings
from mailfilter.config.sockets import ShortSocketPath
from mailfilter.config.values import Address
from mailfilter.errors import MailfilterError
from mailfilter.server.process.validation import get_listen_addresses, resolve_address, resolve_group_id

BACKLOG = 1024


class Listener:
    """The listening sockets of one address. A host name may resolve to several."""

    def __init__(self, role: str, address: Address, settings: Settings) -> None:
        self.role = role
        self.address = address
        self.permissions = _get_socket_permissions(role, settings)
        self.sockets: list[socket.socket] = []
        self._inode = 0
        try:
            if address.path:
                self._open_unix_socket(settings)
            else:
                self._open_tcp_sockets()
        except OSError as error:
            self.close()
            hint = "; the daemon's user must be in that group" if error.errno == errno.EPERM else ""
            cause = os.strerror(error.errno) if error.errno else error
            raise MailfilterError(f"cannot listen on {address} ({role}): {cause}{hint}") from None

    def close(self) -> None:
        for listening_socket in self.sockets:
            listening_socket.close()
        with contextlib.suppress(OSError):
            if self._inode and os.lstat(self.address.path).st_ino == self._inode:
                os.unlink(self.address.path)

    def _open_tcp_sockets(self) -> None:
        endpoints = resolve_address(self.address)
        for family, socket_address in endpoints:
            try:
                is_dual_stack = socket_address[0] == "::" and socket.has_dualstack_ipv6()
                self.sockets.append(
                    socket.create_server(socket_address, family=family, backlog=BACKLOG, dualstack_ipv6=is_dual_stack)
                )
            except OSError as error:
                # `localhost` resolves to an IPv6 address even if IPv6 is disabled.
                is_unavailable = error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
                if not is_unavailable or (not self.sockets and socket_address == endpoints[-1][1]):
                    raise

    def _open_unix_socket(self, settings: Settings) -> None:
        mode, group = self.permissions
        self.sockets.append(listening_socket := socket.socket(socket.AF_UNIX))
        with ShortSocketPath(self.address.path) as path:
            _remove_stale_socket(path)
            umask = os.umask(0o777 & ~mode)
            try:
                listening_socket.bind(path)
            finally:
                os.umask(umask)
        self._inode = os.lstat(self.address.path).st_ino
        home_stat = settings.home.stat()
        owner, default_group = (home_stat.st_uid, home_stat.st_gid) if os.geteuid() == 0 else (-1, -1)
        os.chown(self.address.path, owner, default_group if group is None else group, follow_symlinks=False)
        listening_socket.listen(BACKLOG)  # last, so that no client connects before the ownership is set


def open_listeners(settings: Settings, current: list[Listener]) -> list[Listener]:
    """Return the listeners that `settings` require. Matching listeners in `current` are reused, and none is closed."""
    existing = {listener.address: listener for listener in current}
    addresses = get_listen_addresses(settings)
    for role, address in addresses.items():
        if (
            address.path
            and address in existing
            and existing[address].permissions != _get_socket_permissions(role, settings)
        ):
            raise MailfilterError(f"changing the permissions of {address} requires a restart")
    opened: dict[Address, Listener] = {}
    try:
        for role, address in addresses.items():
            if address not in existing:
                opened[address] = Listener(role, address, settings)
    except MailfilterError:
        for listener in opened.values():
            listener.close()
        raise
    listeners = existing | opened
    for role, address in addresses.items():
        listeners[address].role = role
    return [listeners[address] for address in addresses.values()]


def _get_socket_permissions(role: str, settings: Settings) -> tuple[int, int | None]:
    """Return the (mode, group ID) of the Unix socket for `role`.

    The mail server's sockets are open to all local users, like loopback ports. Their directory restricts access.
    """
    if role in ("score_socket", "teach_socket"):
        key = role.replace("socket", "group")
        return 0o660, resolve_group_id(getattr(settings, key), key)
    return 0o600 if role == "private" else 0o666, None


def _remove_stale_socket(path: str) -> None:
    """Unlink `path` if it is a socket with no listener. Any other file is kept, and makes `bind` fail."""
    with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if stat.S_ISSOCK(os.lstat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)
