"""Writes folders in the formats of mail clients, and reads them back through `mailfilter.sources`."""

import bz2
import gzip
import lzma
import os
from compression import zstd

from mailfilter.config.loading import load_settings
from mailfilter.sources.discovery import read_account_batches, read_batches
from mailfilter.sources.entry import UnreadableSourceError
from mailfilter.sources.reading import read_entry
from tests.support.mail import make_message

FROM_LINE = b"From a@example.org Mon Jan  4 09:30:00 2027\n"
COMPRESSORS = {"gzip": gzip.compress, "bzip2": bz2.compress, "xz": lzma.compress, "zstd": zstd.compress}


def make_note(subject, headers="", body="see you"):
    return make_message(body, subject, headers)


def make_mbox(*messages, from_line=FROM_LINE):
    return b"".join(from_line + raw + b"\n" for raw in messages)


def make_emlx(raw, flags):
    plist = f"<plist><dict>\n<key>flags</key>\n\t<integer>{flags}</integer>\n</dict></plist>\n"
    return b"%-10d\n" % len(raw) + raw + plist.encode()


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def write_tree(root, files):
    for name, content in files.items():
        write_file(root / name, content)
    return root


def create_maildir(root, files=None):
    for subdirectory in ("cur", "new", "tmp"):
        (root / subdirectory).mkdir(parents=True)
    return write_tree(root, files or {})


def list_entries(path, with_hashes=False):
    return [
        entry for batch in read_batches(str(path), load_settings(), with_hashes=with_hashes) for entry in batch.entries
    ]


def read_content_or_error(entry):
    """Return the bytes of `entry`, or its error message."""
    try:
        return read_entry(entry)
    except UnreadableSourceError as error:
        return str(error)


def read_batch_contents(batch):
    return [read_content_or_error(entry) for group in batch.fetch(batch.entries) for entry in group]


def read_contents(path):
    return [content for batch in read_batches(str(path), load_settings()) for content in read_batch_contents(batch)]


def read_account_folders(path):
    """Return each folder's label or skip reason, and its contents, keyed by folder name."""
    folders = {}
    for batch in read_account_batches(str(path), load_settings()):
        role = batch.skip_reason or {True: "spam", False: "ham"}[batch.spam]
        folders.setdefault(batch.name, (role, []))[1].extend(read_batch_contents(batch))
    return folders


def take_snapshot(root):
    paths = sorted([root, *root.rglob("*")])
    return [(path, os.stat(path).st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths]
