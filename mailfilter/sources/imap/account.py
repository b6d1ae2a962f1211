"""The IMAP implementation of SortableAccount: lists the newest mail, waits for changes, and moves spam to Junk.

Every step of a move leaves at least one copy on the server. Errors are raised as by ImapConnection.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from math import ceil

from imapclient.exceptions import IMAPClientAbortError, IMAPClientError

from mailfilter.config.settings import Settings
from mailfilter.errors import MailfilterError
from mailfilter.sources.entry import MAX_BATCH_ENTRY_COUNT, Batch, Entry, FolderRole
from mailfilter.sources.imap.connection import ImapConnection, is_session_failure
from mailfilter.sources.imap.folders import GMAIL_CAPABILITY, ImapFolder, list_folders
from mailfilter.sources.imap.open_folder import SelectedFolder, parse_uid
from mailfilter.sources.imap.truncation import TRAINING_FETCH_LENGTH, truncate_for_training
from mailfilter.sources.imap.url import ImapUrl
from mailfilter.sources.roles import rank_junk_folder
from mailfilter.sources.selection import FolderSelection

# IDLE is restarted at this interval, which detects a dead connection. A server without IDLE is polled at it.
IDLE_SECONDS = 30.0
# The interval at which an idling connection's socket is read. It causes no network traffic.
POLL_SECONDS = 0.25
MAX_CLASSIFIED_LENGTH = 4 << 20
# Gmail suspends IMAP for an account that downloads 2,500 MB in a day, and any 24 hours overlap two calendar days.
GMAIL_DAILY_DOWNLOAD_LIMIT = 1_000_000_000


class ImapAccount:
    def __init__(
        self, url: ImapUrl, settings: Settings, selection: FolderSelection, *, allow_shared_credentials: bool
    ) -> None:
        if url.uid or url.folder not in ("", "INBOX"):
            raise MailfilterError(f"{url}: sort takes a whole account; end the URL after the host")
        self._url = url._replace(folder="")
        self.name, self.owner = str(self._url), url.user
        self.canonical_name = f"imaps://{url.user.lower().replace('@', '%40')}@{url.server}"
        self._selection = selection._replace(account=self.name, owner=self.owner)
        self._connection = ImapConnection(self._url, settings, allow_shared_credentials=allow_shared_credentials)
        self._folders: dict[str, ImapFolder] = {}

    @property
    def downloaded_bytes(self) -> int:
        return self._connection.downloaded_bytes

    def get_daily_download_limit(self) -> int | None:
        return GMAIL_DAILY_DOWNLOAD_LIMIT if self._connection.client.has_capability(GMAIL_CAPABILITY) else None

    @contextmanager
    def connect(self) -> Iterator[None]:
        with self._connection.open_session():
            with self._connection.translate_errors():
                can_move = any(map(self._connection.client.has_capability, ("MOVE", "UIDPLUS")))
            if not can_move:
                raise MailfilterError(
                    f"{self.name}: the server has neither MOVE nor UIDPLUS, so moving one message could erase others "
                    "that are marked as deleted; nothing was changed"
                )
            yield

    def list_folders(self) -> list[Batch]:
        with self._connection.translate_errors():
            self._folders = {folder.name: folder for folder in list_folders(self._connection)}
        self._folders.setdefault("INBOX", ImapFolder("INBOX", "INBOX", (FolderRole.INBOX,), False))
        folders = sorted(self._folders.values(), key=lambda folder: folder.name != "INBOX")
        return [
            self._selection.create_folder_batch(self._get_origin(folder), folder.name, folder.roles)._replace(
                has_read_flags=True
            )
            for folder in folders
        ]

    def get_change_token(self, folder: Batch) -> str:
        client = self._connection.client
        items = ["MESSAGES", "UIDNEXT", "UIDVALIDITY", "UNSEEN"]
        if client.has_capability("CONDSTORE"):
            items.append("HIGHESTMODSEQ")
        with self._connection.translate_errors(), self._skip_if_refused():
            imap_folder = self._folders[folder.name]
            # Archiving removes a message from Gmail's inbox, and adds none to All Mail.
            server_names = [imap_folder.server_name, *["INBOX"] * imap_folder.is_gmail_archive]
            return "".join(str(sorted(client.folder_status(name, items).items())) for name in server_names)
        return ""

    def open_folder(self, folder: Batch) -> Iterator[Batch] | None:
        imap_folder = self._folders[folder.name]
        select_folder = partial(
            SelectedFolder,
            self._connection,
            imap_folder.server_name,
            folder.origin,
            archived_only=imap_folder.is_gmail_archive,
        )
        with self._connection.translate_errors():
            if folder.name == "INBOX":
                self._inbox = select_folder()
                return self._iter_batches(folder, self._inbox)
            with self._skip_if_refused():
                return self._iter_batches(folder, select_folder())
        return None

    def get_uid_validity(self) -> int:
        return self._inbox.uid_validity

    def fetch(self, entries: list[Entry]) -> Iterator[list[Entry]]:
        return self._inbox.fetch(entries, MAX_CLASSIFIED_LENGTH)

    def truncate_for_training(self, raw: bytes) -> bytes:
        return truncate_for_training(raw)

    def move_to_junk(self, sources: list[str]) -> None:
        with self._connection.translate_errors():
            client, junk_name = self._connection.client, self._ensure_junk_folder()
            uids = list(map(parse_uid, sources))
            self._inbox.select_folder(readonly=False)
            if client.has_capability("MOVE"):
                client.move(uids, junk_name)
            else:
                client.copy(uids, junk_name)
                self._delete_and_expunge(uids)
            self._inbox.deselect()

    def remove_originals(self, sources: list[str]) -> bool:
        if self._connection.client.has_capability("MOVE"):
            return False
        with self._connection.translate_errors():
            self._inbox.select_folder(readonly=False)
            self._delete_and_expunge(list(map(parse_uid, sources)))
            self._inbox.deselect()
        return True

    def iter_poll_delays(self, seconds: float) -> Iterator[float]:
        with self._connection.translate_errors():
            client, listed_inbox = self._connection.client, self._inbox
            if SelectedFolder(self._connection, "INBOX", self.name).next_uid != listed_inbox.next_uid:
                return  # mail arrived during the previous run
            if not client.has_capability("IDLE"):
                yield min(seconds, IDLE_SECONDS)
                return
            for _ in range(ceil(seconds / IDLE_SECONDS)):
                try:
                    client.idle()
                except IMAPClientError as error:
                    # An untagged response before the server's continuation request desynchronizes IMAPClient.
                    raise IMAPClientAbortError(str(error)) from None
                for _ in range(ceil(IDLE_SECONDS / POLL_SECONDS)):
                    if responses := client.idle_check(0):
                        break
                    yield POLL_SECONDS
                responses += client.idle_done()[1]
                if any(b"EXISTS" in line or b"EXPUNGE" in line for line in responses):
                    return

    def _iter_batches(self, folder: Batch, selected_folder: SelectedFolder) -> Iterator[Batch]:
        fetch = partial(selected_folder.fetch, max_length=TRAINING_FETCH_LENGTH)
        with self._connection.translate_errors():
            for uids in selected_folder.iter_uid_windows(MAX_BATCH_ENTRY_COUNT):
                entries = selected_folder.list_entries(sorted(uids, reverse=True))
                yield folder._replace(entries=entries, fetch=fetch, omitted_count=len(uids) - len(entries))

    def _delete_and_expunge(self, uids: list[int]) -> None:
        """Remove only `uids`, with UID EXPUNGE. EXPUNGE and CLOSE would remove every message marked as deleted."""
        self._connection.client.delete_messages(uids, silent=True)
        self._connection.client.uid_expunge(uids)

    def _ensure_junk_folder(self) -> str:
        """Return the server's name for the Junk folder, creating the folder if there is none."""
        junk_folders = [
            folder
            for folder in self._folders.values()
            if folder.roles[-1] == FolderRole.JUNK and FolderRole.TRASH not in folder.roles
        ]
        if junk_folders:
            return min(
                junk_folders, key=lambda folder: (not folder.has_special_use, rank_junk_folder(folder.name))
            ).server_name
        client = self._connection.client
        personal_namespaces = client.namespace().personal if client.has_capability("NAMESPACE") else None
        prefix = personal_namespaces[0][0] if personal_namespaces else ""
        server_name = f"{prefix.decode() if isinstance(prefix, bytes) else prefix}Junk"
        client.create_folder(server_name)
        with self._skip_if_refused():
            client.subscribe_folder(server_name)  # many mail clients show only subscribed folders
        self._folders[server_name] = ImapFolder(server_name, server_name, (FolderRole.JUNK,), False)
        return server_name

    def _get_origin(self, folder: ImapFolder) -> str:
        return str(self._url._replace(folder=folder.name))

    @contextmanager
    def _skip_if_refused(self) -> Iterator[None]:
        """Suppress a rejected command, so that a folder that was deleted, or shared without read access, is skipped."""
        try:
            yield
        except (IMAPClientError, UnicodeError) as error:
            if is_session_failure(error):
                raise
