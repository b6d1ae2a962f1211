"""A stand-in for a hosted IMAP account, on loopback with TLS, with a profile for each provider.

It implements only the commands that mailfilter sends. The replies are those that the providers' users have reported.
"""

import base64
import math
import re
import select
import shlex
import socketserver
import ssl
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from imaplib import Time2Internaldate
from itertools import count
from typing import NamedTuple

from mailfilter.message.headers.parsing import parse_subject
from tests.support.commands import find_free_port
from tests.support.dovecot import PASSWORD


class Profile(NamedTuple):
    """`folders` maps names to attributes, Junk first. `limit_reply` answers a FETCH beyond `remaining_bytes`."""

    capabilities: str
    folders: dict[str, str]
    wrong_password_reply: str
    limit_reply: str = "NO [LIMIT] UID FETCH Rate limit hit."
    requires_id: bool = False


ALL_MAIL = "[Gmail]/All Mail"
GMAIL = Profile(
    "IDLE NAMESPACE ID X-GM-EXT-1 UIDPLUS MOVE AUTH=XOAUTH2",
    {
        "[Gmail]/Spam": r"\Junk",
        "[Gmail]": r"\Noselect",
        ALL_MAIL: r"\All",
        "[Gmail]/Drafts": r"\Drafts",
        "[Gmail]/Important": r"\Important",
        "[Gmail]/Sent Mail": r"\Sent",
        "[Gmail]/Trash": r"\Trash",
    },
    "NO [AUTHENTICATIONFAILED] Invalid credentials (Failure)",
    "BYE [OVERQUOTA] Account exceeded command or bandwidth limits.",
)
MICROSOFT_365 = Profile(
    "IDLE NAMESPACE ID UIDPLUS MOVE AUTH=XOAUTH2",
    {"Junk Email": r"\Junk", "Archive": "", "Calendar": "", "Deleted Items": r"\Trash", "Sent Items": r"\Sent"},
    "NO LOGIN failed.",
    "NO Request is throttled. Suggested Backoff Time: 299910 milliseconds",
)
YAHOO = Profile(
    "ID MOVE NAMESPACE UIDPLUS",
    {"Bulk": r"\Junk", "Archive": r"\Archive"},
    "NO [AUTHENTICATIONFAILED] LOGIN Invalid credentials",
)
NETEASE = Profile("ID UIDPLUS", {"&V4NXPpCuTvY-": r"\Junk"}, "NO LOGIN Login error or password error", requires_id=True)
PROFILES = {"Gmail": GMAIL, "Microsoft 365": MICROSOFT_365, "Yahoo": YAHOO, "163.com": NETEASE}
_GMAIL_LABELS = {
    "INBOX": r"\\Inbox",
    "[Gmail]/Drafts": r"\\Draft",
    "[Gmail]/Important": r"\\Important",
    "[Gmail]/Sent Mail": r"\\Sent",
}


@dataclass(eq=False)
class StoredMessage:
    raw: bytes
    flags: set[str]
    arrived_at: float


@dataclass
class Refusal:
    """Answers `reply` to `count` commands that match `pattern`, after letting `skip_count` of them through."""

    pattern: str
    reply: str
    count: float = math.inf
    skip_count: int = 0


@dataclass
class Folder:
    attributes: str = ""
    messages: dict[int, StoredMessage] = field(default_factory=dict)
    next_uid: int = 1

    def append(self, message):
        self.messages[self.next_uid] = message
        self.next_uid += 1

    def discard(self, message):
        self.messages = {uid: other for uid, other in self.messages.items() if other is not message}


class ImapProvider(socketserver.ThreadingTCPServer):
    """A context manager for one account, which also has the methods of a mail client.

    `commands` are those received, `secrets` the passwords and tokens, and `downloads` a (subject, size) per body sent.
    """

    daemon_threads = allow_reuse_address = True

    def __init__(self, profile, certificate_directory):
        super().__init__(("127.0.0.1", find_free_port()), _Session)
        self.tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls_context.load_cert_chain(certificate_directory / "cert.pem", certificate_directory / "key.pem")
        self.profile, self.password, self.lock = profile, PASSWORD, threading.RLock()
        self.path = f"imaps://me%40example.org@127.0.0.1:{self.server_address[1]}"
        self.folders = {name: Folder(attributes) for name, attributes in (profile.folders | {"INBOX": ""}).items()}
        self.junk = next(iter(profile.folders))
        self.remaining_bytes = math.inf
        self.refusals, self.commands, self.secrets, self.downloads = [], [], [], []
        self.refused_count = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()

    def add_message(self, folder, raw, flags=(), age_days=0):
        self.store_message(
            StoredMessage(raw.replace(b"\n", b"\r\n"), set(flags), time.time() - age_days * 86400), folder
        )

    def store_message(self, message, folder):
        """Add `message` to `folder`. On Gmail it is in All Mail too, unless it is spam or deleted."""
        with self.lock:
            if ALL_MAIL in self.folders and folder in (self.junk, "[Gmail]/Trash"):
                for other_folder in self.folders.values():
                    other_folder.discard(message)
            elif ALL_MAIL in self.folders and message not in self.folders[ALL_MAIL].messages.values():
                self.folders[ALL_MAIL].append(message)
            if folder != ALL_MAIL:
                self.folders.setdefault(folder, Folder()).append(message)

    def find_message(self, name, folder):
        return next(message for message in self.folders[folder].messages.values() if parse_subject(message.raw) == name)

    def move(self, name, folder, destination):
        with self.lock:
            self.folders[folder].discard(message := self.find_message(name, folder))
            self.store_message(message, destination)

    def list_messages(self, folder):
        with self.lock:
            return sorted(parse_subject(message.raw) for message in self.folders[folder].messages.values())

    def take_refusal(self, command):
        """Return the reply of the first refusal that applies to `command`, or None."""
        for refusal in self.refusals:
            if refusal.count and re.search(refusal.pattern, command):
                if refusal.skip_count:
                    refusal.skip_count -= 1
                    continue
                refusal.count -= 1
                return refusal.reply
        return None


class _Session(socketserver.BaseRequestHandler):
    """Each `handle_COMMAND` method returns its refusal, or None for OK."""

    def handle(self):
        self.folder, self.has_id, self.output = None, False, []
        with (
            suppress(OSError),
            self.server.tls_context.wrap_socket(self.request, server_side=True) as self.connection,
            self.connection.makefile("rb") as self.lines,
        ):
            self.connection.sendall(b"* OK ready\r\n")
            for line in self.lines:
                tag, command = line.decode().strip().split(" ", 1)
                reply = self.run_command(command)
                is_closing = reply.startswith("BYE")
                self.send_line(f"{'*' if is_closing else tag} {reply}")
                self.flush()
                if is_closing:
                    return

    def run_command(self, command):
        name, *arguments = shlex.split(command.removeprefix("UID "))
        with self.server.lock:
            self.server.commands.append(command)
            reply = self.server.take_refusal(command)
            if not reply and name != "IDLE":
                reply = getattr(self, f"handle_{name.lower()}")(*arguments)
            self.server.refused_count += bool(reply)
        if not reply and name == "IDLE":
            self.wait_for_done()
        return reply or "OK completed"

    def send_line(self, text):
        self.output.append(text.encode() + b"\r\n")

    def flush(self):
        self.connection.sendall(b"".join(self.output))
        self.output.clear()

    def wait_for_done(self):
        self.send_line("+ idling")
        self.flush()
        while not select.select([self.connection], [], [], 0.02)[0]:
            if self.folder.next_uid != self.reported_next_uid:
                self.report_message_count()
                self.flush()
        self.lines.readline()

    def report_message_count(self):
        self.reported_next_uid = self.folder.next_uid
        self.send_line(f"* {len(self.folder.messages)} EXISTS")

    def find_messages(self, uids):
        return {uid: self.folder.messages[uid] for uid in map(int, uids.split(",")) if uid in self.folder.messages}

    def handle_capability(self):
        self.send_line(f"* CAPABILITY IMAP4rev1 {self.server.profile.capabilities}")

    def handle_login(self, user, secret):
        self.server.secrets.append(secret)
        return None if secret == self.server.password else self.server.profile.wrong_password_reply

    def handle_authenticate(self, mechanism):
        self.send_line("+ ")
        self.flush()
        return self.handle_login("", re.search("Bearer ([^\1]*)", base64.b64decode(self.lines.readline()).decode())[1])

    def handle_logout(self):
        self.send_line("* BYE logging out")

    def handle_id(self, *fields):
        self.has_id = True
        self.send_line("* ID NIL")

    def handle_list(self, reference, pattern):
        for name, folder in self.server.folders.items():
            self.send_line(f'* LIST ({folder.attributes}) "/" "{name}"')

    def handle_status(self, name, *items):
        folder = self.server.folders[name]
        unread_count = sum(r"\Seen" not in message.flags for message in folder.messages.values())
        values = f"MESSAGES {len(folder.messages)} UIDNEXT {folder.next_uid} UIDVALIDITY 1 UNSEEN {unread_count}"
        self.send_line(f'* STATUS "{name}" ({values})')

    def handle_select(self, name):
        if self.server.profile.requires_id and not self.has_id:
            return "NO SELECT Unsafe Login. Please contact kefu@188.com for help"
        self.folder = self.server.folders[name]
        self.report_message_count()
        self.send_line("* OK [UIDVALIDITY 1] ok")
        self.send_line(f"* OK [UIDNEXT {self.folder.next_uid}] ok")
        return None

    handle_examine = handle_select

    def handle_search(self, sequence_set, *criteria):
        uids, matches = list(self.folder.messages), []
        for sequence_range in sequence_set.split(","):
            first, _, last = sequence_range.partition(":")
            if int(last or first) > len(uids):
                return "BAD The specified message set is invalid."
            matches += uids[int(first) - 1 : int(last or first)]
        undeleted = (uid for uid in matches if r"\Deleted" not in self.folder.messages[uid].flags)
        self.send_line(" ".join(["* SEARCH", *map(str, undeleted)]))
        return None

    def handle_fetch(self, uids, *items):
        request, numbers = " ".join(items), dict(zip(self.folder.messages, count(1), strict=False))
        for uid, message in self.find_messages(uids).items():
            prefix = f"* {numbers[uid]} FETCH (UID {uid}"
            if body_match := re.search(r"BODY\.PEEK\[](?:<0\.(\d+)>)?", request):
                body = message.raw[: int(body_match[1] or len(message.raw))]
                if len(body) > self.server.remaining_bytes:
                    return self.server.profile.limit_reply
                self.server.remaining_bytes -= len(body)
                self.server.downloads.append((parse_subject(message.raw), len(body)))
                self.send_line(f"{prefix} BODY[]{'<0>' * bool(body_match[1])} {{{len(body)}}}")
                self.output.append(body + b")\r\n")
                continue
            values = {
                "FLAGS": f"({' '.join(message.flags)})",
                "INTERNALDATE": Time2Internaldate(message.arrived_at),
                "RFC822.SIZE": len(message.raw),
                "X-GM-LABELS": self.format_labels(message) if "X-GM-LABELS" in request else "",
            }
            self.send_line(f"{prefix} {' '.join(f'{key} {value}' for key, value in values.items() if key in request)})")
        return None

    def format_labels(self, message):
        names = [name for name, folder in self.server.folders.items() if message in folder.messages.values()]
        return "({})".format(" ".join(f'"{_GMAIL_LABELS.get(name, name)}"' for name in names if name != ALL_MAIL))

    def handle_copy(self, uids, destination):
        for message in self.find_messages(uids).values():
            self.server.store_message(StoredMessage(message.raw, set(message.flags), message.arrived_at), destination)

    def handle_move(self, uids, destination):
        for message in self.find_messages(uids).values():
            self.folder.discard(message)
            self.server.store_message(message, destination)

    def handle_store(self, uids, operation, flags):
        for message in self.find_messages(uids).values():
            message.flags.add(r"\Deleted")

    def handle_expunge(self, uids):
        for message in self.find_messages(uids).values():
            self.folder.discard(message)
