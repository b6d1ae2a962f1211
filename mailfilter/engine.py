"""`Filter`, the facade through which every front end and the Python API classify and learn mail.

Classification never raises and makes no database query. Other methods raise MailfilterError. Documented methods quote
the types that are imported lazily, so that `inspect.signature` works on them.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from mailfilter.authentication.records import add_recorded_verification
from mailfilter.classifier.features import extract_features
from mailfilter.classifier.model import Model
from mailfilter.classifier.verdict import Verdict
from mailfilter.config.loading import load_settings
from mailfilter.config.settings import Settings
from mailfilter.errors import MailfilterError
from mailfilter.extraction import IncomingMessage, parse_incoming
from mailfilter.feedback.overrides import Override, compute_keyed_fingerprint
from mailfilter.message.address import encode_envelope_address
from mailfilter.message.envelope import Envelope, parse_recorded_envelope
from mailfilter.message.excerpt import Excerpt
from mailfilter.message.headers.parsing import get_field_values
from mailfilter.message.headers.tagging import Tag, add_tag
from mailfilter.message.parsing import MessageParser
from mailfilter.pipeline import ClassificationResult, classify_messages
from mailfilter.policy.decision import Decision
from mailfilter.policy.rule_index import get_rule_index
from mailfilter.policy.users import resolve_user
from mailfilter.store.feedback import lookup_file
from mailfilter.training.model_cache import get_model_path, load_model
from mailfilter.training.tokenizer_settings import load_tokenizer_config

if TYPE_CHECKING:
    from mailfilter.classifier.explanation import Explanation
    from mailfilter.feedback.correspondents import SentMessage
    from mailfilter.training.examples import Outcome, TrainingExample
    from mailfilter.training.refit import Mapper
    from mailfilter.training.transaction import Transaction

_WARM_UP_MESSAGE = "From: a@example.org\nSubject: 你好\nContent-Type: text/html; charset=gbk\n\n"
_WARM_UP_MESSAGE += "<a href=http://example.com>歡迎 café</a>"


class ModelState(NamedTuple):
    """`fitted` is a Unix time, or 0. `problem` is "", or the reason that there is no model and its remedy."""

    ham: int = 0
    spam: int = 0
    revision: int = 0
    fitted: float = 0.0
    problem: str = ""


class Processed(NamedTuple):
    decision: Decision
    message: bytes


class Filter:
    """The filter whose state is in the directory `home`. It is cheap to construct, and thread-safe."""

    def __init__(self, home: str | os.PathLike[str] | None = None, *, settings: Settings | None = None) -> None:
        self.settings = settings or load_settings(home)
        if self.settings.rules:
            get_rule_index(self.settings)  # reports an invalid rule now, since classification never raises
        self._model_path = get_model_path(self.settings.home)
        self._lookup_path = self.settings.home / lookup_file.FILE_NAME
        self._applied_tokenizer_config: object = None

    # Classification

    def check(self, raw: bytes) -> Verdict:
        """Return the scorer's verdict, or that of a correction or release. Rules and preferences are not applied."""
        return self.check_many([raw])[0]

    def check_many(self, raws: Iterable[bytes]) -> list[Verdict]:
        """Return the result of `check` for each of `raws`, at a lower cost per message."""
        return [result.get_verdict() for result in self.classify([(raw, None) for raw in raws])]

    def decide(self, raw: bytes, envelope: Envelope | None = None) -> Decision:
        """Return the delivery decision for `raw`. If `envelope` is None, use the one recorded in its header."""
        return self.decide_many([(raw, envelope)])[0]

    def decide_many(
        self, messages: Sequence[IncomingMessage], excerpts: Sequence[Excerpt | None] = ()
    ) -> list[Decision]:
        return [result.decide(self.settings) for result in self.classify(messages, excerpts)]

    def verify(self, messages: Sequence[tuple[bytes, Envelope]]) -> Sequence[tuple[bytes, Envelope]]:
        """Return new `messages` with DNS results in their envelopes, if `dns_resolver` is set. It blocks on DNS."""
        if not self.settings.dns_resolver:
            return messages
        from mailfilter.verification import verify_messages

        return verify_messages(messages, self.settings)

    def verify_for_explanation(self, raw: bytes, envelope: Envelope, *, is_quarantined: bool = False) -> Envelope:
        """Add what delivery recorded if `raw` was filtered, and otherwise the current DNS results. Record nothing."""
        if is_quarantined or get_field_values(raw, b"x-mailfilter"):
            envelope = add_recorded_verification(raw, envelope, self.settings)
        if envelope.verification or not self.settings.dns_resolver:
            return envelope
        from mailfilter.verification import verify_messages

        return verify_messages([(raw, envelope)], self.settings, record=False)[0][1]

    def verify_and_decide(self, raw: bytes, envelope: Envelope) -> Decision:
        return self.decide_many(self.verify([(raw, envelope)]))[0]

    def decide_isolated(self, raw: bytes, envelope: Envelope) -> Decision:
        """Run `verify_and_decide` in a child process, so that a message that crashes a native parser is unsure."""
        from mailfilter.concurrency.isolation import run_isolated

        crashed = Verdict(0.0, "unsure", "error", "reading this message crashes the filter")
        decision = run_isolated(partial(self.verify_and_decide, raw, envelope))
        return decision or ClassificationResult(raw, envelope, crashed).decide(self.settings)

    def process(
        self,
        raw: bytes,
        sender: str = "",
        recipients: Iterable[str] = (),
        *,
        client: str = "",
        authenticated: bool = False,
    ) -> Processed:
        """Return the decision and the tagged message, for a program that received `raw` over the network itself."""
        envelope = build_received_envelope(sender, recipients)._replace(client=client, authenticated=authenticated)
        return self._decide_and_tag(*self.verify([(raw, envelope)])[0])

    async def process_async(
        self,
        raw: bytes,
        sender: str = "",
        recipients: Iterable[str] = (),
        *,
        client: str = "",
        authenticated: bool = False,
    ) -> Processed:
        """Run `process` without blocking the event loop. Parsing uses a thread, and waiting for DNS does not."""
        from asyncio import to_thread

        envelope = build_received_envelope(sender, recipients)._replace(client=client, authenticated=authenticated)
        if self.settings.dns_resolver:
            from mailfilter.verification import verify_message

            envelope = await verify_message(raw, envelope, self.settings, to_thread)
        return await to_thread(self._decide_and_tag, raw, envelope)

    def _decide_and_tag(self, raw: bytes, envelope: Envelope) -> Processed:
        decision = self.decide(raw, envelope)
        return Processed(decision, add_tag(raw, decision.tag))

    def explain(self, raw: bytes) -> "Explanation":  # noqa: UP037
        _require_bytes(raw)
        envelope = self.verify_for_explanation(raw, parse_recorded_envelope(raw))
        return self.classify([(raw, envelope)])[0].explain(self.get_model(), self.settings)

    def classify(
        self, messages: Sequence[IncomingMessage], excerpts: Sequence[Excerpt | None] = ()
    ) -> list[ClassificationResult]:
        """Run the pipeline on `messages`. Verdicts, decisions and explanations all derive from the results."""
        for raw, _ in messages:
            _require_bytes(raw)
        _, model, problem = load_model(self._model_path)
        return classify_messages(messages, model, problem, lookup_file.load(self._lookup_path), self.settings, excerpts)

    # Training

    def learn(self, raw: bytes, *, spam: bool, origin: str = "api", person: str = "") -> "Outcome":  # noqa: UP037
        """Train on `raw`. `origin` is the value that `forget --source` matches, and `person` is the labeler."""
        from mailfilter.training.examples import ExampleBatch
        from mailfilter.training.learn import learn_examples

        example = self.build_example(raw, spam=spam, origin=origin, user=person)
        with self.begin_training() as transaction:
            (outcome,) = learn_examples(transaction, self.settings, [ExampleBatch([example])], 1)
        return outcome

    def submit(self, raw: bytes, *, spam: bool, origin: str = "api", person: str = "") -> "Outcome":  # noqa: UP037
        """Queue `raw` for training. Its own verdict follows the label at once, and the next `sync` fits the model."""
        return self.submit_many([self.build_example(raw, spam=spam, origin=origin, user=person)])[0]

    def submit_many(self, examples: Sequence[TrainingExample]) -> list[Outcome]:
        from mailfilter.training.pending import submit_examples

        return submit_examples(self.settings, examples)

    def build_example(self, raw: bytes, *, spam: bool, origin: str = "api", user: str = "") -> TrainingExample:
        from mailfilter.training.examples import build_example

        _require_bytes(raw)
        if not raw.strip():
            raise MailfilterError("cannot train on an empty message")
        return build_example(
            raw, self.settings, spam=bool(spam), origin=origin, labeler=resolve_user(user, self.settings)
        )

    def forget(self, raw: bytes, *, person: str = "") -> bool:
        """Remove `raw` from the training set, or only the label of `person`. Return False if there was none."""
        from mailfilter.message.headers.upstream_filters import unwrap_spam_report
        from mailfilter.training.forget import forget_identities
        from mailfilter.training.transaction import has_ledger

        _require_bytes(raw)
        identity = MessageParser(unwrap_spam_report(raw), self.settings.subject_prefix).compute_identity()
        if not has_ledger(self.settings):
            return False
        with self.begin_training() as transaction:
            return bool(forget_identities(transaction, [identity], resolve_user(person, self.settings)))

    @contextmanager
    def begin_training(self, mapper: Mapper = map, *, rebuild: bool = False) -> Iterator[Transaction]:
        """Open the transaction in which the functions of `training` change the ledger and the model."""
        from mailfilter.store.feedback.database import open_existing_feedback_store
        from mailfilter.training.pending import StalledQueueError, fit_pending
        from mailfilter.training.transaction import TRAINING_LOCK_TIMEOUT, begin_transaction

        # Pending examples are older than this transaction, so fitting them later would undo it.
        with open_existing_feedback_store(self.settings, TRAINING_LOCK_TIMEOUT) as feedback_store:
            if feedback_store:
                with suppress(StalledQueueError) if rebuild else nullcontext():  # a rebuild may repair the cause
                    fit_pending(self.settings, feedback_store, TRAINING_LOCK_TIMEOUT, durable=True)
                feedback_store.publish_lookup_file()
        with begin_transaction(self.settings, mapper, rebuild=rebuild) as transaction:
            yield transaction

    # Feedback other than training examples. These methods do not wait for the training lock.

    def begin_release(self, raw: bytes, recipients: Sequence[bytes]) -> bytes:
        """Record that the quarantined `raw` is released to `recipients`, and return the copy to deliver."""
        from mailfilter.feedback.recording import record_release
        from mailfilter.store.feedback.database import begin_feedback_update

        with begin_feedback_update(self.settings) as feedback_store:
            token = record_release(
                feedback_store,
                *self._compute_message_hashes(raw),
                [resolve_user(recipient, self.settings) for recipient in recipients],
            )
        return add_tag(raw, Tag(0.0, self.settings.threshold, "ham", "released", (("release", token),)))

    def cancel_release(self, raw: bytes, recipients: Sequence[bytes]) -> None:
        from mailfilter.feedback.recording import cancel_release
        from mailfilter.store.feedback.database import begin_feedback_update

        with begin_feedback_update(self.settings) as feedback_store:
            cancel_release(
                feedback_store,
                self._compute_message_hashes(raw)[0],
                [resolve_user(recipient, self.settings) for recipient in recipients],
            )

    def mark_released(self, *raws: bytes) -> None:
        """Classify every copy of `raws` as ham for all users, until it is learned as spam."""
        self._set_global_override(raws, Override.RELEASED)

    def mark_self_sent(self, *raws: bytes) -> None:
        """Exempt `raws`, which mailfilter is about to send, from filtering and training."""
        self._set_global_override(raws, Override.SELF_SENT)

    def record_sent(self, sent_messages: Iterable[SentMessage]) -> None:
        from mailfilter.feedback.recording import record_sent
        from mailfilter.store.feedback.database import begin_feedback_update

        if sent_messages := list(sent_messages):
            with begin_feedback_update(self.settings) as feedback_store:
                record_sent(feedback_store, sent_messages)

    # The model

    def sync(self, patience: float = 30, *, apply_settings: bool = True, durable: bool = True) -> bool:
        """Fit pending examples, apply other hosts' changes, and repair the model file. Return whether it changed.

        `patience` is the lock timeout in seconds. A read-only command disables `apply_settings`, so that its segmenter
        or dictionary causes no refit. The daemon disables `durable`, since it rewrites the model file at startup.
        """
        from mailfilter.training.sync import sync_local_files

        # Apply each configuration once, or the daemon would keep undoing a command that ran with other settings.
        configured = load_tokenizer_config(self.settings)
        should_apply = apply_settings and configured != self._applied_tokenizer_config
        changed = sync_local_files(self.settings, patience, follow_settings=should_apply, durable=durable)
        if should_apply:
            self._applied_tokenizer_config = configured
        return changed

    def warm_up(self) -> None:
        """Load the lazily loaded libraries and dictionaries now, so that forked workers share them."""
        extract_features(
            [Excerpt.from_parsed(MessageParser(_WARM_UP_MESSAGE.encode()).parse_content())], self.get_model().tokenizer
        )
        self.decide(_WARM_UP_MESSAGE.encode())
        if self.settings.dns_resolver:
            import mailfilter.verification  # noqa: F401

    def get_model(self) -> Model:
        """Return this host's model, or an empty one."""
        return load_model(self._model_path).model or Model.create_empty(load_tokenizer_config(self.settings))

    def model_state(self) -> ModelState:
        stored, model, problem = load_model(self._model_path)
        if stored is None or model is None:
            return ModelState(problem=problem)
        return ModelState(
            model.metadata.ham_count, model.metadata.spam_count, stored.revision.number, model.metadata.fitted_at
        )

    def _set_global_override(self, raws: Iterable[bytes], override: Override) -> None:
        from mailfilter.feedback.recording import record_global_override
        from mailfilter.store.feedback.database import begin_feedback_update

        keys = [self._compute_message_hashes(raw) for raw in raws]
        with begin_feedback_update(self.settings) as feedback_store:
            record_global_override(feedback_store, keys, override)

    def _compute_message_hashes(self, raw: bytes) -> tuple[bytes, bytes]:
        """Return the identity and the fingerprint of `raw`, as classification computes them."""
        _require_bytes(raw)
        message = parse_incoming(raw, self.settings)
        return message.compute_identity(), compute_keyed_fingerprint(message)


def build_received_envelope(sender: str, recipients: Iterable[str]) -> Envelope:
    """Return the envelope of a message without a local Received field, whose whole header is therefore untrusted."""
    participants = (sender, recipients) if isinstance(recipients, str) else (sender, *recipients)
    addresses = list(map(encode_envelope_address, participants))
    return Envelope(addresses[0], tuple(addresses[1:]), client="", has_received_field=False)


def _require_bytes(raw: object) -> None:
    if not isinstance(raw, bytes):
        raise TypeError(f"a message must be raw bytes, not {type(raw).__name__}")
