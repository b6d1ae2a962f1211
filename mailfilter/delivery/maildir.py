"""The `maildir:` next hop: writes and fsyncs a file per message, with envelope fields prepended. Failures are 451s."""

import asyncio
import os
import time
from collections.abc import Sequence
from pathlib import Path

from mailfilter.delivery.replies import NEXT_HOP_FAILED, OK, Reply
from mailfilter.delivery.smtp_client import HOST_NAME
from mailfilter.delivery.wire import parse_smtp_path
from mailfilter.store.files import create_private_file


class MaildirTransaction:
    extensions = {  # noqa: RUF012 (never changed)
        line.split()[0]: line
        for line in (b"SIZE", b"8BITMIME", b"SMTPUTF8", b"XFORWARD NAME ADDR PORT PROTO HELO IDENT SOURCE")
    }

    def __init__(self, path: str) -> None:
        self.error_message = ""
        self._directory = Path(path)
        self._envelope_fields: list[bytes] = []

    async def send_mail_command(self, command: bytes, xforward: Sequence[bytes] = ()) -> Reply:
        self._envelope_fields = [b"Return-Path: <%s>\n" % _parse_command_address(command)]
        return OK

    async def add_recipients(self, *commands: bytes) -> list[Reply]:
        self._envelope_fields += [b"Delivered-To: %s\n" % _parse_command_address(command) for command in commands]
        return [OK] * len(commands)

    async def send_data(self, raw: bytes) -> list[Reply]:
        try:
            reply = Reply(b"250 2.0.0 Delivered as " + os.fsencode(await asyncio.to_thread(self._store_message, raw)))
        except OSError as error:
            reply, self.error_message = NEXT_HOP_FAILED, error.strerror or str(error)
        return [reply] * (len(self._envelope_fields) - 1)

    def close(self) -> None:
        self._envelope_fields = []

    def _store_message(self, raw: bytes) -> str:
        self._directory.parent.mkdir(parents=True, exist_ok=True)
        for directory in (self._directory, *(self._directory / part for part in ("tmp", "new", "cur"))):
            _make_directory(directory)
        seconds, microseconds = divmod(time.time_ns() // 1000, 1_000_000)
        name = f"{seconds}.M{microseconds:06}R{os.urandom(6).hex()}.{HOST_NAME.decode()}"
        temporary_path = self._directory / "tmp" / name
        try:
            with open(create_private_file(temporary_path), "wb") as file:
                file.writelines([*self._envelope_fields, raw.replace(b"\r\n", b"\n")])
                file.flush()
                os.fsync(file.fileno())
            temporary_path.rename(self._directory / "new" / name)
        finally:
            temporary_path.unlink(missing_ok=True)
        directory_fd = os.open(self._directory / "new", os.O_RDONLY)
        try:
            os.fsync(directory_fd)
        finally:
            os.close(directory_fd)
        return name


def _parse_command_address(command: bytes) -> bytes:
    path = parse_smtp_path(command.partition(b":")[2])
    return path[0] if path else b""


def _make_directory(directory: Path) -> None:
    """Create `directory` if it is missing. When running as root, give it the owner of its parent."""
    try:
        directory.mkdir(mode=0o700)
    except FileExistsError:
        return
    if os.geteuid() == 0:
        parent_stat = directory.parent.stat()
        os.chown(directory, parent_stat.st_uid, parent_stat.st_gid, follow_symlinks=False)
