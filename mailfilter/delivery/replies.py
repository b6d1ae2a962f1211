"""The SMTP reply type, and all fixed replies that the daemon generates. Failure details go to the log, not the client.

An internal failure never produces a 5xx reply.
"""

from typing import NamedTuple


class Reply(NamedTuple):
    """An SMTP reply. `text` has all its lines in wire format, without the final CRLF."""

    text: bytes

    @property
    def code(self) -> int:
        return int(self.text[:3])

    @property
    def ok(self) -> bool:
        return self.text.startswith(b"2")

    def __str__(self) -> str:
        return self.text.decode(errors="replace").replace("\r\n", " ")


BYE = Reply(b"221 2.0.0 Bye")
OK = Reply(b"250 2.0.0 Ok")
NOT_VERIFIED = Reply(b"252 2.5.2 Cannot verify the address, but will attempt delivery")
START_MAIL_INPUT = Reply(b"354 End data with <CR><LF>.<CR><LF>")

TIMED_OUT = Reply(b"421 4.4.2 Idle or slow for too long")
SHUTTING_DOWN = Reply(b"421 4.3.2 Shutting down, try again later")
TOO_MANY_CONNECTIONS = Reply(b"421 4.7.0 Too many connections, try again later")
CLIENT_NOT_ALLOWED = Reply(b"421 4.7.1 This address may not connect")
EXTENSIONS_CHANGED = Reply(b"421 4.3.0 The next hop has changed, connect again")
LOCAL_ERROR = Reply(b"451 4.3.0 Local error, try again later")
STORAGE_FAILED = Reply(b"451 4.3.0 Cannot store the message, try again later")
NEXT_HOP_FAILED = Reply(b"451 4.4.1 The next hop failed, try again later")
COPY_FAILED = Reply(b"451 4.3.0 Cannot deliver to every recipient, try again later")
OUTBOUND_LIMIT_EXCEEDED = Reply(b"451 4.7.1 This account has exceeded its hourly recipient limit, try again later")
LOGIN_BLOCKED_AFTER_QUEUE = Reply(b"451 4.7.1 This account is blocked from sending")
INSUFFICIENT_MEMORY = Reply(b"452 4.3.1 Too much mail in progress, try again later")
TOO_MANY_RECIPIENTS = Reply(b"452 4.5.3 Too many recipients")

LINE_TOO_LONG = Reply(b"500 5.5.2 Line too long")
BAD_SYNTAX = Reply(b"501 5.5.4 Syntax error")
NEED_GREETING = Reply(b"503 5.5.1 Send a greeting first")
NEED_MAIL = Reply(b"503 5.5.1 Send MAIL first")
NEED_RECIPIENT = Reply(b"503 5.5.1 No valid recipients")
IN_TRANSACTION = Reply(b"503 5.5.1 A transaction is in progress")
REJECTED = Reply(b"550 5.7.1 Message rejected as spam")
LOGIN_BLOCKED = Reply(b"550 5.7.1 This account is blocked from sending")
MESSAGE_TOO_BIG = Reply(b"552 5.3.4 Message too big")
