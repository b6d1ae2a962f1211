"""A fake next hop on loopback that records messages, delivers nothing, and can be scripted to fail."""

import contextlib
import socket
import socketserver
import threading
from typing import NamedTuple

EXTENSIONS = ("PIPELINING", "SIZE 200000000", "8BITMIME", "SMTPUTF8", "DSN", "XFORWARD NAME ADDR PROTO HELO IDENT")
DISCONNECT = "hang up"
STALL = "stall"


class ReceivedMessage(NamedTuple):
    """`commands` are the transaction's XFORWARD and MAIL commands, and the RCPT commands that were accepted."""

    commands: list[bytes]
    raw: bytes

    @property
    def recipients(self):
        return [line.partition(b"<")[2].rpartition(b">")[0].decode() for line in self.commands if line[:4] == b"RCPT"]


class NextHop:
    """`script` maps a command prefix to an action that replaces the default reply.

    The prefix of the greeting is `connect`, and that of the end of data is `.`, or `. RECIPIENT` in LMTP. An action is
    a reply, DISCONNECT, STALL (until `stop`), or a function that returns one of those or None.
    `sessions` records each connection's commands, and `messages` each message that was received completely.
    """

    def __init__(self, script=None, *, lmtp=False, extensions=EXTENSIONS, port=0):
        self.script = dict(script or {})
        self.lmtp = lmtp
        self.extensions = extensions
        self.port = port
        self.sessions = []
        self.messages = []
        self.stopped = threading.Event()
        self.connections = set()

    @property
    def address(self):
        return f"{'lmtp:' if self.lmtp else ''}127.0.0.1:{self.port}"

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def start(self):
        """Start listening. The server can restart on the same port after `stop`."""
        self.stopped.clear()
        self._server = _Server(("127.0.0.1", self.port), _Session)
        self._server.hop = self
        self.port = self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def stop(self):
        self.stopped.set()
        self._server.shutdown()
        self._server.server_close()
        self.drop_connections()

    def drop_connections(self):
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 512


class _Session(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        self.hop = self.server.hop
        self.hop.connections.add(self.connection)
        with contextlib.suppress(OSError):
            self._run_session()
        self.hop.connections.discard(self.connection)

    def _run_session(self):
        commands, transaction = [], []
        self.hop.sessions.append(commands)
        self._send_reply(b"connect", "220 next-hop")
        for line in self.rfile:
            commands.append(command := line.removesuffix(b"\r\n"))
            verb = command[:4].upper()
            if verb in (b"EHLO", b"LHLO"):
                lines = [f"250-{keyword}\r\n" for keyword in ("next-hop", *self.hop.extensions)]
                is_expected_verb = (verb == b"LHLO") == self.hop.lmtp
                self._send_reply(
                    command, "".join(lines) + "250 HELP" if is_expected_verb else "500 5.5.1 Unknown command"
                )
            elif verb == b"QUIT":
                return
            elif verb == b"DATA":
                if self._send_reply(command, "354 Go ahead"):
                    self._receive_message(transaction)
                    transaction = []
            elif self._send_reply(command, "250 2.1.0 Fine") and verb != b"HELO":
                transaction = [] if verb == b"RSET" else [*transaction, command]

    def _receive_message(self, transaction):
        lines = []
        # Match the most lenient real servers: a lone dot ends the message, with any line ending.
        while (line := self.rfile.readline()).rstrip(b"\r\n") != b".":
            if not line:
                raise ConnectionError
            lines.append(line.removeprefix(b"."))
        self.hop.messages.append(message := ReceivedMessage(transaction, b"".join(lines)))
        for recipient in message.recipients if self.hop.lmtp else [""]:
            self._send_reply(f". {recipient}".encode(), f"250 2.0.0 Queued as Q{len(self.hop.messages)}")

    def _send_reply(self, step, default_reply):
        action = next(
            (value for prefix, value in list(self.hop.script.items()) if step.startswith(prefix.encode())), None
        )
        reply = (action() if callable(action) else action) or default_reply
        if reply == STALL:
            self.hop.stopped.wait()
        if reply in (DISCONNECT, STALL):
            raise ConnectionError
        self.wfile.write(reply.encode() + b"\r\n")
        return reply[0] in "23"
