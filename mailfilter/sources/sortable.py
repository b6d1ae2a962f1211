"""The account interface that `sort` uses, implemented for IMAP and for Maildirs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Protocol

from mailfilter.sources.entry import Batch, Entry


class SortableAccount(Protocol):
    """`name` is the account's path, or its URL without a password. `owner` is a login, an address or "".

    `canonical_name` is the same for every spelling of `name`, such as a path through a symbolic link.
    """

    name: str
    canonical_name: str
    owner: str

    @property
    def downloaded_bytes(self) -> int:
        """The total size of the message content that was fetched over the network."""

    def get_daily_download_limit(self) -> int | None:
        """Return the bytes that can safely be fetched per day, or None if the provider has no known limit."""

    def connect(self) -> AbstractContextManager[None]:
        """Open the session that the other methods require. Raise if mail cannot be moved safely in this account."""

    def list_folders(self) -> list[Batch]:
        """Return an empty batch for each folder, the inbox first."""

    def get_change_token(self, folder: Batch) -> str:
        """Return a string that changes whenever `folder` changes."""

    def open_folder(self, folder: Batch) -> Iterator[Batch] | None:
        """Return the messages of `folder`, newest first, or None if it cannot be opened.

        Several folders may be open at once. The methods below require the inbox to have been opened.
        """

    def get_uid_validity(self) -> int:
        """Return the inbox's UIDVALIDITY. While it is unchanged, a source identifies the same message."""

    def fetch(self, entries: list[Entry]) -> Iterator[list[Entry]]:
        """Yield the inbox's `entries` in groups, ready for `read_entry` and for classification."""

    def truncate_for_training(self, raw: bytes) -> bytes:
        """Return the part of `raw` to train on, which is equal for a batch's `fetch` and for the method above."""

    def move_to_junk(self, sources: list[str]) -> None: ...

    def remove_originals(self, sources: list[str]) -> bool:
        """Complete a move that was interrupted after the copy. Return False if moves are atomic in this account."""

    def iter_poll_delays(self, seconds: float) -> Iterator[float]:
        """Yield delays to sleep for, until the inbox differs from its last listing or they total `seconds`."""
