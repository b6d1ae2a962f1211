"""Lists the folders of an IMAP account, and their messages in batches.

A message that the server cannot return, or a folder of an account that it cannot open, becomes an entry with an
`error_message`. Any other failure raises MailfilterError.
"""

from collections.abc import Iterator
from typing import NamedTuple

from imapclient.exceptions import IMAPClientError

from mailfilter.config.settings import Settings
from mailfilter.errors import MailfilterError
from mailfilter.sources.entry import MAX_BATCH_ENTRY_COUNT, Batch, Entry, FolderRole
from mailfilter.sources.imap.connection import ImapConnection, is_session_failure
from mailfilter.sources.imap.open_folder import SelectedFolder
from mailfilter.sources.imap.url import ImapUrl
from mailfilter.sources.progress import ProgressTracker
from mailfilter.sources.roles import decode_folder_name, get_role_by_name, get_special_use_role
from mailfilter.sources.selection import FolderSelection

GMAIL_CAPABILITY = "X-GM-EXT-1"
# Messages per SEARCH command, whose response is one line of at most 1 MB.
_SEARCH_WINDOW = 50_000


class ImapFolder(NamedTuple):
    """`server_name` is the name as the server encodes it. `name` is the decoded name, with "/" between levels.

    `is_gmail_archive` is true for Gmail's All Mail, the only folder that shows archived mail without a label.
    """

    server_name: str
    name: str
    roles: tuple[FolderRole, ...]  # of its ancestors and itself
    has_special_use: bool
    is_gmail_archive: bool = False

    def get_name_variants(self) -> tuple[str, ...]:
        return self.name, decode_folder_name(self.server_name), self.server_name


def read_imap_folder(url: ImapUrl, settings: Settings, *, allow_shared_credentials: bool) -> Iterator[Batch]:
    connection = ImapConnection(url, settings, allow_shared_credentials=allow_shared_credentials)
    folders = _connect_and_list_folders(connection)
    requested_name = url.folder or "INBOX"
    matching_folders = [folder for folder in folders if requested_name in folder.get_name_variants()]
    if not matching_folders:
        raise _make_missing_folder_error(url, folders)
    return _read_folders(connection, matching_folders[:1], None)


def read_imap_account(
    url: ImapUrl, settings: Settings, selection: FolderSelection, *, allow_shared_credentials: bool
) -> Iterator[Batch]:
    """Return the batches of every folder, or of the folder in `url` and its descendants."""
    if url.uid:
        raise MailfilterError(f"{url}: this is one message, not an account; train on it with --ham or --spam")
    connection = ImapConnection(url, settings, allow_shared_credentials=allow_shared_credentials)
    folders = matching_folders = _connect_and_list_folders(connection)
    if url.folder:
        root_name = next((folder.name for folder in folders if url.folder in folder.get_name_variants()), url.folder)
        matching_folders = [folder for folder in folders if f"{folder.name}/".startswith(f"{root_name}/")]
        if not matching_folders:
            raise _make_missing_folder_error(url, folders)
    return _read_folders(
        connection, matching_folders, selection._replace(account=str(url._replace(folder="")), owner=url.user)
    )


def _make_missing_folder_error(url: ImapUrl, folders: list[ImapFolder]) -> MailfilterError:
    names = ", ".join(folder.name for folder in folders[:30])
    return MailfilterError(f"{url}: no such folder; the account has {names}{', ...' * (len(folders) > 30)}")


def _connect_and_list_folders(connection: ImapConnection) -> list[ImapFolder]:
    """List the folders in a separate session, because a run may read other sources for hours before this one."""
    with connection.open_session(), connection.translate_errors():
        return list_folders(connection)


def list_folders(connection: ImapConnection) -> list[ImapFolder]:
    list_response = connection.client.list_folders()
    special_use_roles: dict[tuple[str, ...], FolderRole | None] = {}
    selectable_names, gmail_archive_levels = {}, None
    for raw_flags, separator, raw_name in list_response:
        flags = [flag.decode(errors="replace").lower() for flag in raw_flags]
        server_name = raw_name if isinstance(raw_name, str) else raw_name.decode(errors="replace")
        levels = tuple(map(decode_folder_name, server_name.split(separator.decode()) if separator else [server_name]))
        if levels[0].upper() == "INBOX":
            levels = ("INBOX", *levels[1:])
        special_use_roles[levels] = get_special_use_role(flags)
        if "\\all" in flags and connection.client.has_capability(GMAIL_CAPABILITY):
            special_use_roles[levels], gmail_archive_levels = FolderRole.ARCHIVE, levels
        if "\\noselect" not in flags and "\\nonexistent" not in flags:
            selectable_names[levels] = server_name
    return [
        ImapFolder(
            server_name,
            "/".join(levels),
            tuple(
                special_use_roles.get(levels[:depth]) or get_role_by_name(level)
                for depth, level in enumerate(levels, 1)
            ),
            special_use_roles[levels] is not None,
            levels == gmail_archive_levels,
        )
        for levels, server_name in sorted(selectable_names.items())
    ]


def _read_folders(
    connection: ImapConnection, folders: list[ImapFolder], selection: FolderSelection | None
) -> Iterator[Batch]:
    tracker = ProgressTracker()
    with connection.open_session(), connection.translate_errors():
        for folder in tracker.track_steps(folders):
            origin = str(connection.url._replace(folder=folder.name, uid=0))
            batch = selection.create_folder_batch(origin, folder.name, folder.roles) if selection else Batch(origin, [])
            batch = batch._replace(progress=tracker.get_fraction(), has_read_flags=True)
            if selection and not selection.should_list_entries(batch):
                yield batch
                continue
            try:
                archived_only = folder.is_gmail_archive and selection is not None
                selected_folder = SelectedFolder(connection, folder.server_name, origin, archived_only=archived_only)
                uids = _select_uids(connection, selected_folder)
            except (IMAPClientError, UnicodeError) as error:
                if not selection or is_session_failure(error):
                    raise
                yield batch._replace(
                    entries=[Entry(origin, error_message=f"{origin}: {connection.format_error(error)}")]
                )
                continue
            if selection and not uids:
                yield batch
            for start in tracker.track_steps(range(0, len(uids), MAX_BATCH_ENTRY_COUNT)):
                entries = selected_folder.list_entries(uids[start : start + MAX_BATCH_ENTRY_COUNT])
                yield batch._replace(entries=entries, fetch=selected_folder.fetch, progress=tracker.get_fraction())


def _select_uids(connection: ImapConnection, selected_folder: SelectedFolder) -> list[int]:
    """Return the UID that the URL specifies, or else all UIDs of `selected_folder`."""
    if not (uid := connection.url.uid):
        return sorted({uid for window in selected_folder.iter_uid_windows(_SEARCH_WINDOW) for uid in window})
    if not selected_folder.message_count or uid not in connection.client.search(["UID", uid]):
        raise MailfilterError(f"{connection.url}: no such message; it may have been moved or deleted")
    return [uid]
