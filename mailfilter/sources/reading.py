"""Reads the bytes of a listed message, or raises UnreadableSourceError with its source and the cause."""

import os

from mailfilter.sources.entry import Entry, UnreadableSourceError
from mailfilter.sources.local.content import (
    CHUNK_SIZE,
    MAX_MESSAGE_LENGTH,
    read_chunks,
    read_prefix,
    require_mail,
    starts_with_mail_field,
)
from mailfilter.sources.local.maildir import retry_after_rename


def read_entry(entry: Entry) -> bytes:
    if entry.error_message:
        raise UnreadableSourceError(entry.error_message)
    if entry.raw is not None:
        return entry.raw
    try:
        return retry_after_rename(entry.source, _read_file)
    except OSError as error:
        raise UnreadableSourceError(f"{entry.source}: {error.strerror}") from None


def _read_file(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a stray named pipe must not hang the run
    try:
        raw = os.read(descriptor, CHUNK_SIZE)
        if len(raw) < CHUNK_SIZE and starts_with_mail_field(raw):
            return raw
        os.lseek(descriptor, 0, os.SEEK_SET)
        with open(descriptor, "rb", closefd=False) as file:
            raw = read_prefix(read_chunks(path, file), MAX_MESSAGE_LENGTH)[:MAX_MESSAGE_LENGTH]
    finally:
        os.close(descriptor)
    require_mail(path, raw)
    return raw
