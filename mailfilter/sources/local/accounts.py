"""Finds the accounts at a path on disk, and their folders: a Maildir++, a tree of Maildirs or mboxes, or Takeout.

An unreadable file or directory below the root becomes an entry with an `error_message`.
"""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from mailfilter.message.mime.charsets import decode_text
from mailfilter.sources.entry import (
    MAX_BATCH_BYTES,
    MAX_BATCH_ENTRY_COUNT,
    Batch,
    Entry,
    FolderRole,
    UnreadableSourceError,
    compute_location_hash,
    group_entries,
)
from mailfilter.sources.local import maildir
from mailfilter.sources.local.directories import (
    DirectoryWalker,
    convert_errors_to_entries,
    is_permission_denied,
    make_error_entry,
    open_child,
)
from mailfilter.sources.local.files import MailFile
from mailfilter.sources.local.flags import parse_gmail_labels
from mailfilter.sources.local.mbox import MboxMessage
from mailfilter.sources.local.owners import infer_owner, is_account_root, is_address, is_domain, is_spool
from mailfilter.sources.progress import ProgressSpan, ProgressTracker
from mailfilter.sources.roles import (
    HAM_ROLES,
    decode_folder_name,
    get_role_by_name,
    has_known_language,
    list_unknown_labels,
    resolve_gmail_folder,
)
from mailfilter.sources.selection import FolderSelection

_LANGUAGE_SAMPLE_COUNT = 1000
_FILE_SUFFIX_PATTERN = re.compile(r"(?i)(?:\.(?:mbox|imapmbox|mbx|sbd|gz|bz2|xz|zst))+$")


class _FolderContext(NamedTuple):
    """The state of a traversal: the current account, and the levels of the folder's name with the role of each.

    While `in_account` is false, a descendant directory may be the root of a separate account.
    """

    selection: FolderSelection
    in_account: bool
    levels: tuple[str, ...] = ()
    roles: tuple[FolderRole, ...] = ()

    def append_level(self, file_name: str) -> _FolderContext:
        """Append the dot-separated levels of `file_name`, as in Maildir++. A domain or address is not split."""
        # A tree copied from Windows may have names in GBK.
        text = _FILE_SUFFIX_PATTERN.sub("", decode_text(os.fsencode(file_name)))
        levels = [decode_folder_name(level) for level in text.split(".") if level]
        roles = [get_role_by_name(level) for level in levels]
        if is_address(text) or (is_domain(text) and set(roles) == {FolderRole.UNKNOWN}):
            levels, roles = [text], [FolderRole.UNKNOWN]
        return self._replace(levels=(*self.levels, *levels), roles=(*self.roles, *roles))

    def enter_child(self, path: str) -> _FolderContext:
        origin = os.path.abspath(path)
        parent, name = os.path.split(origin)
        # Descendants of a folder such as Junk or Trash inherit its role, but below a domain that name may be a login.
        below_domain = any(map(is_domain, parent.split("/")[-2:]))
        in_special_folder = self.create_folder_batch(parent).role not in HAM_ROLES and not below_domain
        if self.in_account or in_special_folder or not is_account_root(origin):
            return self.append_level(name)
        # A mail client's accounts, such as Thunderbird's "Local Folders", are not named after their owner.
        owner = infer_owner(origin, is_named_after_owner=maildir.is_maildir(origin))
        return _FolderContext(self.selection._replace(account=origin, owner=owner), in_account=True)

    def create_folder_batch(self, origin: str) -> Batch:
        return self.selection.create_folder_batch(
            origin, "/".join(self.levels) or "INBOX", self.roles or [FolderRole.INBOX]
        )

    def iter_batches(self, origin: str, entries: Iterable[Entry], *, has_read_flags: bool = False) -> Iterator[Batch]:
        folder = self.create_folder_batch(origin)._replace(has_read_flags=has_read_flags)
        groups = group_entries(entries if self.selection.should_list_entries(folder) else ())
        for group in chain([next(groups, [])], groups):
            yield folder._replace(entries=group)


def read_directory_account(
    path: str, selection: FolderSelection, tracker: ProgressTracker, home: Path
) -> Iterator[Batch]:
    origin = os.path.abspath(path)
    root_context = _create_root_context(origin, selection)
    parent, name = os.path.split(origin)
    # ~/Maildir next to mailfilter's home belongs to the admin, whatever their parent directory is named.
    if root_context.selection.owner == os.path.basename(parent) and home.absolute().is_relative_to(parent):
        root_context = root_context._replace(selection=root_context.selection._replace(owner=""))
    named_context = root_context.append_level(name)
    # The root is the inbox, unless it is a subfolder of a Maildir++ or has the name of a special folder.
    is_folder = name.startswith(".") and maildir.is_maildir(parent)
    if is_folder or named_context.create_folder_batch(origin).role not in (
        FolderRole.UNKNOWN,
        FolderRole.INBOX,
        FolderRole.ALL_MAIL,
        FolderRole.EXCLUDED,
    ):
        root_context = named_context
    return _read_directory(DirectoryWalker(with_hashes=True, tracker=tracker), path, root_context)


def read_mbox_account(file: MailFile, selection: FolderSelection, tracker: ProgressTracker) -> Iterator[Batch]:
    directory, name = os.path.split(file.origin)
    if name == "mbox" and directory.endswith(".mbox"):  # as Apple Mail exports it
        name = os.path.basename(directory)
    context = _create_root_context(file.origin, selection).append_level(name)
    if set(context.roles) == {FolderRole.UNKNOWN}:  # an account of one folder, such as /var/mail/li
        context = context._replace(roles=(FolderRole.INBOX,))
    return _read_mbox(file, context, tracker)


def _create_root_context(origin: str, selection: FolderSelection) -> _FolderContext:
    in_account = maildir.is_maildir(origin) or is_account_root(origin)
    return _FolderContext(selection._replace(account=origin, owner=infer_owner(origin)), in_account)


def _read_directory(walker: DirectoryWalker, path: str, context: _FolderContext) -> Iterator[Batch]:
    origin = os.path.abspath(path)
    try:
        children = walker.enter_directory(path)
    except (UnreadableSourceError, OSError) as error:
        yield from context.iter_batches(origin, [make_error_entry(path, error)])
        return
    if children is None:
        return
    with walker.tracker.begin_span(len(children)) as span:
        if maildir.is_maildir(path):
            subfolders = [
                child
                for child in children
                if os.path.isdir(child) and child.name not in (*maildir.SUBDIRECTORIES, "tmp")
            ]
            span.total = 1 + len(subfolders)
            yield from context.iter_batches(
                origin,
                convert_errors_to_entries(path, maildir.iter_entries(path, True, walker.tracker)),
                has_read_flags=True,
            )
        elif path.rstrip("/").endswith(".mbox"):
            # Apple Mail stores a folder as NAME.mbox, with its messages at any depth and its subfolders as *.mbox.
            subfolders = [child for child in children if child.name.endswith(".mbox")]
            content_children = walker.tracker.track_steps(
                [child for child in children if not child.name.endswith(".mbox")]
            )
            span.total = 1 + len(subfolders)
            entries = (entry for child in content_children for entry in walker.iter_child_entries(origin, child))
            # Its native store is .emlx files, with flags. An export is a file named mbox, without flags.
            yield from context.iter_batches(origin, entries, has_read_flags=not os.path.isfile(f"{path}/mbox"))
        else:
            subfolders = []
            loose_entries = _iter_message_files(walker, origin, children, subfolders, span)
            if not context.selection.should_list_entries(context.create_folder_batch(origin)):
                # Exhaust the iterator anyway: it collects the subfolders, which must still be reported.
                loose_entries = iter(list(loose_entries)[:1])
            # A directory that contains only other folders is not a folder itself.
            if (first_entry := next(loose_entries, None)) or not subfolders:
                yield from context.iter_batches(origin, chain([first_entry], loose_entries) if first_entry else [])
        span.completed = span.total - len(subfolders)
        for child in subfolders:
            if not os.path.isdir(child):
                yield from _read_mbox_child(child, context.enter_child(child.path), walker.tracker)
            elif child.name[0] != "." or maildir.is_maildir(child.path) or is_permission_denied(child.path):
                yield from _read_directory(walker, child.path, context.enter_child(child.path))
            span.completed += 1


def _iter_message_files(
    walker: DirectoryWalker,
    origin: str,
    children: list[os.DirEntry[str]],
    subfolders: list[os.DirEntry[str]],
    span: ProgressSpan,
) -> Iterator[Entry]:
    """Yield the `children` that are single messages. Append directories and mboxes to `subfolders` instead."""
    for index, child in enumerate(children):
        span.completed = index - len(subfolders)
        if os.path.isdir(child):
            subfolders.append(child)
        elif child.name[0] == ".":
            continue
        elif entry := walker.detect_single_message(origin, child):
            yield entry
        else:
            try:
                file = open_child(child)
                # MH numbers its messages, and they may keep their From line.
                if file.is_mbox and not child.name.isdigit():
                    subfolders.append(child)
                else:
                    yield from file.iter_entries(True, walker.tracker)
            except UnreadableSourceError as error:
                yield make_error_entry(child.path, error)


def _read_mbox_child(child: os.DirEntry[str], context: _FolderContext, tracker: ProgressTracker) -> Iterator[Batch]:
    try:
        yield from _read_mbox(open_child(child), context, tracker)
    except UnreadableSourceError as error:
        yield from context.iter_batches(os.path.abspath(child.path), [make_error_entry(child.path, error)])


def _read_mbox(file: MailFile, context: _FolderContext, tracker: ProgressTracker) -> Iterator[Batch]:
    # In a spool, a message without a status field is known to be unread.
    in_spool = bool(is_spool(os.path.dirname(file.origin)))
    for batch in _split_mbox_by_folder(file, context, tracker):
        yield batch._replace(has_read_flags=file.has_read_flags or in_spool)


def _split_mbox_by_folder(file: MailFile, context: _FolderContext, tracker: ProgressTracker) -> Iterator[Batch]:
    folder = context.create_folder_batch(file.origin)
    if folder.role not in (*HAM_ROLES, FolderRole.ALL_MAIL):
        yield from context.iter_batches(file.origin, file.iter_entries(True, tracker))
        return
    # A Takeout mbox interleaves its folders, so each folder has a pending batch.
    pending_batches: dict[str, Batch] = {}
    entry_count = byte_count = 0
    is_takeout = None
    is_language_known = True
    for entry, message in file.iter_mbox_messages(True, tracker):
        if is_takeout is None:
            is_takeout = b"x-gmail-labels" in message.metadata_fields
            is_language_known = not (is_takeout and file.is_regular) or _has_known_label_language(file.path)
        batch = folder
        if b"x-gmail-labels" in message.metadata_fields and (is_takeout or _is_labeled_after_delivery(message)):
            labels = parse_gmail_labels(message)
            name, role = resolve_gmail_folder(labels)
            unknown_labels = list_unknown_labels(labels) if role == FolderRole.ARCHIVE else []
            if unknown_labels and not is_language_known:
                role = FolderRole.UNKNOWN_LANGUAGE
            # Each unknown label is a level of the name, so that --dry-run shows it and --exclude matches it.
            batch = context.selection.create_folder_batch(file.origin, "/".join([name, *unknown_labels]), [role])
            batch = batch._replace(unknown_labels=tuple(unknown_labels))
            # A later export with the same file name may have the message in another folder.
            if entry.location_hash and role != FolderRole.INBOX:
                entry = entry._replace(location_hash=entry.location_hash ^ compute_location_hash(role))
        if byte_count >= MAX_BATCH_BYTES or entry_count >= MAX_BATCH_ENTRY_COUNT:
            yield from pending_batches.values()
            pending_batches, entry_count, byte_count = {}, 0, 0
        batch = pending_batches.get(batch.name) or pending_batches.setdefault(batch.name, batch._replace(entries=[]))
        if context.selection.should_list_entries(batch):
            batch.entries.append(entry)
            entry_count, byte_count = entry_count + 1, byte_count + len(message.raw)
    yield from pending_batches.values() or [folder]


def _has_known_label_language(path: str) -> bool:
    messages = islice(MailFile(path).iter_mbox_messages(False, ProgressTracker()), _LANGUAGE_SAMPLE_COUNT)
    return any(has_known_language(parse_gmail_labels(message)) for _, message in messages)


def _is_labeled_after_delivery(message: MboxMessage) -> bool:
    """Return whether X-Gmail-Labels precedes every Received field. A sender can forge it only below them."""
    header = message.raw[: message.header_end].lower()
    return b"received:" not in header.partition(b"x-gmail-labels:")[0]
