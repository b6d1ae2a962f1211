"""Lets a running daemon score a small run of `classify`, which would otherwise spend most of its time on startup.

The daemon answers only if its settings equal the command's. After any failure the command scores the whole run itself.
"""

import json
import os
from collections.abc import Iterator
from functools import partial
from itertools import batched, chain

from mailfilter.app.classified_message import ClassifiedMessage
from mailfilter.client.spamc import send_classify_request
from mailfilter.config.loading import compute_settings_digest
from mailfilter.config.settings import Settings
from mailfilter.config.sockets import CLASSIFY_CONNECTION_COUNT, get_private_socket_path
from mailfilter.training.ingest.tasks import EntryWithOrigin, read_entries

# A larger run amortizes its startup, and would take the daemon's time from arriving mail.
MAX_MESSAGE_COUNT, MAX_TOTAL_SIZE = 500, 32 << 20

_REQUEST_MESSAGE_COUNT = 16

type Task = list[EntryWithOrigin]


def classify_through_daemon(
    settings: Settings, flags: dict[str, str], recipient: str, tasks: Iterator[Task]
) -> tuple[list[ClassifiedMessage], Iterator[Task] | None]:
    """Return the results of all `tasks` and None, or else no results and an iterator that still has all `tasks`."""
    socket_path = get_private_socket_path(settings.home)
    # With a shared database, the command must synchronize this host first. The field `User` cannot carry white space.
    if settings.database or " " in recipient or not recipient.isprintable() or not os.path.exists(socket_path):
        return [], tasks
    consumed_tasks: list[Task] = []
    if messages := _read_small_run(tasks, consumed_tasks):
        from concurrent.futures import ThreadPoolExecutor

        send = partial(_classify_batch, socket_path, compute_settings_digest(settings), flags, recipient)
        try:
            with ThreadPoolExecutor(CLASSIFY_CONNECTION_COUNT) as executor:
                batches = executor.map(send, batched(messages, _REQUEST_MESSAGE_COUNT, strict=False))
                return list(chain.from_iterable(batches)), None
        except OSError:
            pass
    return [], chain(consumed_tasks, tasks)


def _read_small_run(tasks: Iterator[Task], consumed_tasks: list[Task]) -> list[tuple[str, bytes]]:
    """Return each message's source and bytes, or none if the run exceeds a limit or has an unreadable message."""
    messages: list[tuple[str, bytes]] = []
    problems: list[str] = []
    total_size = 0
    for task in tasks:
        consumed_tasks.append(task)
        for entry, _, raw in read_entries(task, problems):
            messages.append((entry.source, raw))
            total_size += len(raw)
            if len(messages) > MAX_MESSAGE_COUNT or total_size > MAX_TOTAL_SIZE:
                return []
    return [] if problems else messages


def _classify_batch(
    socket_path: str, digest: str, flags: dict[str, str], recipient: str, messages: tuple[tuple[str, bytes], ...]
) -> list[ClassifiedMessage]:
    rows = json.loads(send_classify_request(socket_path, [raw for _, raw in messages], recipient, flags, digest))
    return [ClassifiedMessage(*message, *row) for message, row in zip(messages, rows, strict=True)]
