"""Defines and builds training examples: a message's excerpt with its label, labeler and label strength."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from mailfilter.classifier.features import Features
from mailfilter.config.settings import Settings
from mailfilter.extraction import extract_excerpt
from mailfilter.feedback.overrides import compute_keyed_fingerprint
from mailfilter.message.envelope import Envelope
from mailfilter.message.excerpt import Excerpt, pack_excerpt
from mailfilter.message.headers.upstream_filters import unwrap_spam_report
from mailfilter.message.parsing import MessageParser, populate_excerpts
from mailfilter.policy.users import ADMIN_USER
from mailfilter.store.ledger.queries import StoredLabel
from mailfilter.store.ledger.schema import LabelStrength
from mailfilter.text.tokenizer import TokenizerConfig

Outcome = Literal["new", "known", "relabelled"]
OutcomeCounter = Counter[Outcome]


class TrainingExample(NamedTuple):
    """A labeled message. `excerpt` is packed. `location_hash` identifies its location in a source, or is 0.

    `moved` means that a user moved the message out of the folder that a filter chose, which is a correction.
    `fingerprint` may be empty if no override can apply to the message.
    """

    identity: bytes
    spam: bool
    origin: bytes
    excerpt: bytes
    labeler: str = ADMIN_USER
    fingerprint: bytes = b""
    strength: LabelStrength = LabelStrength.EXPLICIT
    moved: bool = False
    location_hash: int = 0

    @property
    def is_explicit(self) -> bool:
        return self.strength == LabelStrength.EXPLICIT


class ExampleBatch(NamedTuple):
    """Training examples and, if already extracted, their `features` under `tokenizer_config`."""

    examples: list[TrainingExample]
    features: Features | None = None
    tokenizer_config: TokenizerConfig | None = None


def build_example(
    raw: bytes, settings: Settings, *, spam: bool, origin: str, labeler: str = ADMIN_USER
) -> TrainingExample:
    """Build an explicitly labeled example. If `raw` is a SpamAssassin report, use the message that it wraps."""
    raw = unwrap_spam_report(raw)
    message = MessageParser(raw, settings.subject_prefix)
    [(example, _)] = build_examples_with_excerpts([(message, raw, origin)], settings, spam, labeler)
    return example._replace(fingerprint=compute_keyed_fingerprint(message))


def build_examples_with_excerpts(
    mail: Sequence[tuple[MessageParser, bytes, str]], settings: Settings, spam: bool, labeler: str
) -> list[tuple[TrainingExample, Excerpt]]:
    """Build an example from each `(parser, raw, origin)` in `mail`, without its fingerprint."""
    messages = [message for message, _, _ in mail]
    identities = [message.compute_identity() for message in messages]
    populate_excerpts(messages)
    excerpts = [extract_excerpt(message, raw, Envelope(delivered=True), settings) for message, raw, _ in mail]
    return [
        (TrainingExample(identity, spam, os.fsencode(origin), pack_excerpt(excerpt), labeler), excerpt)
        for (_, _, origin), identity, excerpt in zip(mail, identities, excerpts, strict=True)
    ]


def get_outcome(example: TrainingExample, stored_label: StoredLabel | None) -> Outcome:
    """Return the effect of the explicit `example` on the ledger, assuming that no other labeler outvotes it."""
    if stored_label is None or stored_label.spam is None:
        return "new"
    return "known" if stored_label.spam == example.spam else "relabelled"
