"""Simulated mail clients that perform the same user actions over IMAP and in a Maildir."""

import os
import time
from datetime import UTC, datetime

from mailfilter.message.headers.parsing import parse_subject
from mailfilter.sources.discovery import get_origin
from tests.sources.folders import create_maildir, write_file
from tests.support.mail import make_sample

_MAILDIR_FLAG_LETTERS = {"\\Seen": "S", "\\Flagged": "F", "\\Answered": "R", "\\Deleted": "T"}
_KEYWORD_LETTERS = {"$Junk": "a", "$NotJunk": "b"}


def make_named_sample(name, *, spam):
    """Return a sample that a trained filter classifies correctly, with `name` as its Subject."""
    return f"Subject: {name}\n".encode() + make_sample(name, spam=spam, purity=0.8).replace(b"Subject:", b"X-Was:")


class ImapMailClient:
    def __init__(self, client, url):
        self.client, self.path = client, url
        self.account_name = get_origin(url)

    def add_message(self, folder, raw, flags=(), age_days=0):
        self._ensure_folder(folder)
        arrived_at = datetime.fromtimestamp(time.time() - age_days * 86400, UTC)
        self.client.append(folder, raw.replace(b"\n", b"\r\n"), flags, arrived_at)

    def move(self, name, folder, destination):
        self._ensure_folder(destination)
        self.client.move(self._find_uids(name, folder), destination)

    def add_flag(self, name, folder, flag):
        self.client.add_flags(self._find_uids(name, folder), [flag])

    def list_messages(self, folder):
        """Return the Subject and flags of each message, sorted."""
        if not self.client.folder_exists(folder):
            return []
        self.client.select_folder(folder, readonly=True)
        responses = self.client.fetch(self.client.search("ALL"), ["BODY.PEEK[]", "FLAGS"]).values()
        letters = (
            "".join(_MAILDIR_FLAG_LETTERS.get(flag.decode(), "") for flag in response[b"FLAGS"])
            for response in responses
        )
        return sorted(
            f"{parse_subject(response[b'BODY[]'])} {flags}".strip()
            for response, flags in zip(responses, letters, strict=True)
        )

    def _find_uids(self, name, folder):
        self.client.select_folder(folder)
        return self.client.search(["SUBJECT", name])

    def _ensure_folder(self, folder):
        if not self.client.folder_exists(folder):
            self.client.create_folder(folder)


class MaildirMailClient:
    def __init__(self, root):
        self.root, self.path = create_maildir(root), str(root)
        self.account_name = self.path

    def add_message(self, folder, raw, flags=(), age_days=0):
        self._ensure_folder(folder)
        unique_name = os.urandom(6).hex()
        name = f"cur/{unique_name}:2,{''.join(map(self._get_flag_letter, flags))}" if flags else f"new/{unique_name}"
        temporary_file = write_file(self._ensure_folder(folder) / "tmp" / unique_name, raw)
        os.utime(temporary_file, (0, time.time() - age_days * 86400))
        temporary_file.rename(self._ensure_folder(folder) / name)

    def move(self, name, folder, destination):
        file = self._find_file(name, folder)
        file.rename(self._ensure_folder(destination) / file.parent.name / file.name)

    def add_flag(self, name, folder, flag):
        file = self._find_file(name, folder)
        unique_name, _, flags = file.name.partition(":2,")
        file.rename(self._ensure_folder(folder) / f"cur/{unique_name}:2,{flags}{self._get_flag_letter(flag)}")

    def list_messages(self, folder):
        files = self._list_files(folder)
        return sorted(f"{parse_subject(file.read_bytes())} {file.name.partition(':2,')[2]}".strip() for file in files)

    def _get_flag_letter(self, flag):
        if flag in _KEYWORD_LETTERS:
            for directory in self.root.glob("**/cur"):
                write_file(directory.parent / "dovecot-keywords", b"0 $Junk\n1 $NotJunk\n")
        return (_MAILDIR_FLAG_LETTERS | _KEYWORD_LETTERS)[flag]

    def _list_files(self, folder):
        return (self.root if folder == "INBOX" else self.root / f".{folder}").glob("[cn][ue][rw]/*")

    def _find_file(self, name, folder):
        return next(file for file in self._list_files(folder) if parse_subject(file.read_bytes()) == name)

    def _ensure_folder(self, folder):
        path = self.root if folder == "INBOX" else self.root / f".{folder}"
        return path if path.exists() else create_maildir(path)
