"""Lists the training examples that look mislabeled, and lets the admin resolve each. Raises MailfilterError."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from mailfilter.classifier.second_stage import SecondStage
from mailfilter.engine import Filter
from mailfilter.errors import MailfilterError
from mailfilter.message.display import build_message_view
from mailfilter.message.excerpt import Excerpt
from mailfilter.policy.users import ADMIN_USER
from mailfilter.store.ledger.queries import STATES_WITH_EXCERPT, Ledger, LedgerRow, open_existing_ledger
from mailfilter.store.ledger.schema import ExampleState, LabelStrength
from mailfilter.training.examples import ExampleBatch, TrainingExample
from mailfilter.training.forget import forget_identities
from mailfilter.training.learn import learn_examples
from mailfilter.training.refit import RECENT_ROW_COUNT, is_contradicted, unpack_stored_excerpt

_DATABASE_TIMEOUT = 10


class SuspectExample(NamedTuple):
    """`identity` is hexadecimal. `score` is held out: it comes from a model that was not trained on the message.

    `strength` and `state` are the display names of a LabelStrength and an ExampleState.
    `labeler` is empty for the admin. `learned_at` is in Unix seconds.
    """

    identity: str
    label: str
    score: float
    subject: str
    sender: str
    labeler: str
    origin: str
    strength: str
    state: str
    learned_at: float


class ExampleContent(NamedTuple):
    """`fields` is the header of `excerpt`, as decoded (name, value) pairs."""

    example: SuspectExample
    excerpt: Excerpt
    fields: list[tuple[str, str]]


def list_suspect_examples(engine: Filter, limit: int = 50) -> list[SuspectExample]:
    """Return up to `limit` recent suspects: fitted and unconfirmed before excluded, each by descending |margin|."""
    with open_existing_ledger(engine.settings, _DATABASE_TIMEOUT) as ledger:
        if ledger is None:
            return []
        with ledger.database.begin_read():
            rows = _find_suspect_rows(ledger, limit)
    second_stage = engine.get_model().metadata.second_stage
    return [_to_suspect_example(row, second_stage) for row in rows]


def read_example(engine: Filter, identity: str) -> ExampleContent | None:
    """Return the example with the hexadecimal `identity`, or None if the ledger has no excerpt for it."""
    identities = _parse_identities([identity])
    with open_existing_ledger(engine.settings, _DATABASE_TIMEOUT) as ledger:
        rows = ledger.get_rows(identities) if ledger else []
    if not rows:
        return None
    excerpt = unpack_stored_excerpt(rows[0].excerpt)
    example = _to_suspect_example(rows[0], engine.get_model().metadata.second_stage)
    return ExampleContent(example, excerpt, build_message_view(excerpt.header.strip() + b"\n\n").fields)


def set_example_labels(engine: Filter, identities: Sequence[str], spam: bool) -> int:
    """Relabel or confirm `identities` explicitly, as the admin. Return how many were still in the ledger."""
    parsed_identities = _parse_identities(identities)
    with engine.begin_training() as transaction:
        examples = [
            TrainingExample(row.identity, spam, row.origin, row.excerpt)
            for row in transaction.ledger.get_rows(parsed_identities)
        ]
        # Remove the admin's earlier correction, but keep the users' corrections for their own mail.
        changed_labels = (
            label for label in transaction.ledger.get_labels(parsed_identities).values() if label.spam != spam
        )
        transaction.remove_feedback([label.identity for label in changed_labels], ADMIN_USER)
        learn_examples(transaction, engine.settings, [ExampleBatch(examples)], 1)
        transaction.ledger.set_reviewed(parsed_identities)
    return len(examples)


def forget_examples(engine: Filter, identities: Sequence[str]) -> int:
    parsed_identities = _parse_identities(identities)
    with engine.begin_training() as transaction:
        return forget_identities(transaction, parsed_identities)


def _find_suspect_rows(ledger: Ledger, limit: int) -> list[LedgerRow]:
    ranked = sorted(
        (state == ExampleState.EXCLUDED, -abs(row.margin or 0), row.number, spam, state)
        for state in STATES_WITH_EXCERPT
        for spam in (False, True)
        for row in ledger.list_recent_margins(spam, RECENT_ROW_COUNT, state)
        if state == ExampleState.UNCONFIRMED or is_contradicted(row, spam)
    )
    return [
        row for *_, number, spam, state in ranked[:limit] for row in ledger.get_rows_by_number(spam, [number], state)
    ]


def _to_suspect_example(row: LedgerRow, second_stage: SecondStage) -> SuspectExample:
    excerpt = unpack_stored_excerpt(row.excerpt)
    return SuspectExample(
        identity=row.identity.hex(),
        label="spam" if row.spam else "ham",
        score=second_stage.compute_score(row.margin or 0, row.novelty, excerpt.signals),
        subject=excerpt.subject,
        sender=excerpt.sender,
        labeler=row.labeler,
        origin=os.fsdecode(row.origin),
        strength=LabelStrength(row.strength).display_name,
        state=ExampleState(row.state).display_name,
        learned_at=row.learned_at,
    )


def _parse_identities(identities: Sequence[str]) -> list[bytes]:
    try:
        return [bytes.fromhex(identity) for identity in identities]
    except ValueError:
        raise MailfilterError("that is not the identity of a training example") from None
