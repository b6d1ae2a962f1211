"""The classification pipeline, which every front end runs.

    1. raw bytes + envelope -> ParsedMessage    `parse_incoming`
    2. authentication and signals -> Excerpt    `extract_excerpt`
    3. features                                 `extract_features`
    4. score -> Verdict                         `classify_features`
    5. feedback, for each recipient             `MessageFeedback.resolve_verdict`
    6. rules and policy -> Decision             `match_rules`, `make_decision`

The front end turns the Decision into its reply. Steps 1 and 2 are in extraction.py, since training shares them.
With `dns_resolver`, verification.py first adds its results to the envelope. No step here uses the network.
Never raises: an internal error must not delay mail, so it becomes the verdict `unsure`.
"""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from mailfilter.authentication.records import add_recorded_verification
from mailfilter.classifier.features import MAX_BATCH_SIZE, extract_features
from mailfilter.classifier.model import Model
from mailfilter.classifier.scoring import GTUBE_TEXT, GTUBE_VERDICT, classify_features
from mailfilter.classifier.signals.table import add_signals
from mailfilter.classifier.verdict import Verdict
from mailfilter.config.settings import Settings
from mailfilter.extraction import IncomingMessage, extract_excerpt, parse_incoming
from mailfilter.feedback.correspondent_domains import detect_domain_imitation
from mailfilter.feedback.records import FeedbackIndex
from mailfilter.feedback.resolution import MessageFeedback
from mailfilter.message.envelope import Envelope, parse_recorded_envelope
from mailfilter.message.excerpt import Excerpt
from mailfilter.message.parsing import MessageParser
from mailfilter.policy.decision import Decision, make_decision
from mailfilter.policy.protected_names import apply_protected_name, detect_protected_name
from mailfilter.policy.rule_effects import adjust_score
from mailfilter.policy.rule_index import get_rule_index
from mailfilter.policy.rule_matching import match_rules
from mailfilter.text.tokenizer import TokenizerConfig

if TYPE_CHECKING:
    from mailfilter.classifier.explanation import Explanation

_EMPTY_ENVELOPE = Envelope(can_divert=False)


def classify_messages(
    messages: Sequence[IncomingMessage],
    model: Model | None,
    model_error: str,
    feedback_index: FeedbackIndex,
    settings: Settings,
    precomputed: Sequence[Excerpt | None] = (),
) -> list[ClassificationResult]:
    """Run steps 1 to 4. `model_error` is why there is no `model`, or "" if there is one or nothing was learned.

    `precomputed` is empty, or the result of `extract_excerpts` for `messages`.
    """
    results = []
    for start in range(0, len(messages), MAX_BATCH_SIZE):
        batch, batch_excerpts = messages[start : start + MAX_BATCH_SIZE], precomputed[start : start + MAX_BATCH_SIZE]
        try:
            results += _classify_batch(batch, model, model_error, feedback_index, settings, batch_excerpts)
        except Exception as error:
            if len(batch) > 1:
                results += [
                    classify_messages([message], model, model_error, feedback_index, settings)[0] for message in batch
                ]
            else:
                failed = Verdict(0.0, "unsure", "error", f"scoring failed with {type(error).__name__}")
                results.append(ClassificationResult(*batch[0], failed))
    return results


def _classify_batch(
    messages: Sequence[IncomingMessage],
    model: Model | None,
    model_error: str,
    feedback_index: FeedbackIndex,
    settings: Settings,
    precomputed: Sequence[Excerpt | None],
) -> list[ClassificationResult]:
    content_index = get_rule_index(settings).content
    extracted_messages = [
        _extract_message(*message, excerpt, feedback_index, settings, needs_parser=bool(content_index))
        for message, excerpt in zip(messages, precomputed or [None] * len(messages), strict=True)
    ]
    parsers = [extracted.parser for extracted in extracted_messages if extracted.parser]
    content_masks = content_index.match(parsers) if content_index else [0] * len(messages)
    scored_excerpts = _score_excerpts(
        [extracted.excerpt for extracted in extracted_messages], model, model_error, settings
    )

    def score_with_signals(excerpt: Excerpt, names: list[str]) -> tuple[Verdict, Excerpt]:
        return _score_excerpts([_add_signals(excerpt, names)], model, model_error, settings)[0]

    results = []
    for message, extracted, scored, content_mask in zip(
        messages, extracted_messages, scored_excerpts, content_masks, strict=True
    ):
        # Impersonation depends on the sender's history, which scoring resolves, so such mail is scored again.
        protected_name = detect_protected_name(*message, scored[1], settings)
        if names := [name for name in (protected_name, detect_domain_imitation(scored[1], feedback_index)) if name]:
            scored = score_with_signals(extracted.excerpt, names)
        spoofed = (
            score_with_signals(extracted.excerpt, [*names, "correspondent_name"])
            if extracted.is_partly_spoofed
            else None
        )
        results.append(ClassificationResult(*message, *scored, extracted.feedback, spoofed, content_mask))
    return results


class _ExtractedMessage(NamedTuple):
    """`is_partly_spoofed` means that the signal `correspondent_name` applies to some recipients but not all."""

    excerpt: Excerpt
    parser: MessageParser | None = None
    feedback: MessageFeedback | None = None
    is_partly_spoofed: bool = False


def _extract_message(
    raw: bytes,
    envelope: Envelope | None,
    precomputed: Excerpt | None,
    feedback_index: FeedbackIndex,
    settings: Settings,
    *,
    needs_parser: bool,
) -> _ExtractedMessage:
    """Run steps 1 and 2. `precomputed` lacks the signals from feedback, so it is extracted again if there are any."""
    if precomputed and not (feedback_index.size or needs_parser):
        return _ExtractedMessage(precomputed)
    parser = (envelope and envelope.parser) or parse_incoming(raw, settings)
    feedback = MessageFeedback(parser, raw, feedback_index, settings) if feedback_index.size else None
    feedback_signals = ["correspondent"] * feedback.is_from_correspondent + feedback.thread_signals if feedback else []
    excerpt = (not feedback_signals and precomputed) or extract_excerpt(
        parser, raw, envelope, settings, feedback_signals
    )
    spoofed_mask = [False]
    if feedback and feedback.has_correspondent_name():
        recipients = (envelope or parse_recorded_envelope(raw)).recipients or (None,)
        spoofed_mask = [feedback.is_name_spoofed(recipient, excerpt) for recipient in recipients]
    if all(spoofed_mask):
        return _ExtractedMessage(_add_signals(excerpt, ["correspondent_name"]), parser, feedback)
    return _ExtractedMessage(excerpt, parser, feedback, any(spoofed_mask))


def _score_excerpts(
    excerpts: Sequence[Excerpt], model: Model | None, model_error: str, settings: Settings
) -> list[tuple[Verdict, Excerpt]]:
    if model_error or not excerpts:
        verdicts = [Verdict(0.0, "unsure", "error", model_error)] * len(excerpts)
    else:
        model = model or _get_untrained_model()
        features = extract_features(excerpts, model.tokenizer)
        verdicts = classify_features(model, features, settings.scorer, settings.threshold)
        excerpts = [
            excerpt._replace(signals=signals)
            for excerpt, signals in zip(excerpts, model.resolve_signals(features), strict=True)
        ]
    return [
        (GTUBE_VERDICT if _has_gtube(excerpt) else apply_protected_name(verdict, excerpt, settings.threshold), excerpt)
        for verdict, excerpt in zip(verdicts, excerpts, strict=True)
    ]


class ClassificationResult(NamedTuple):
    """The result of steps 1 to 4. `feedback` is None while the feedback store is empty.

    If the signal `correspondent_name` applies to only some recipients, `spoofed` is their verdict and excerpt.
    `content_mask` has the rules whose conditions on the content hold.
    """

    raw: bytes
    envelope: Envelope | None
    scorer_verdict: Verdict
    excerpt: Excerpt = Excerpt()
    feedback: MessageFeedback | None = None
    spoofed: tuple[Verdict, Excerpt] | None = None
    content_mask: int = 0

    def get_verdict(self) -> Verdict:
        return self.feedback.apply_override(self.scorer_verdict) if self.feedback else self.scorer_verdict

    def decide(self, settings: Settings) -> Decision:
        feedback = self.feedback
        # Delivered mail cannot be diverted, so its envelope is needed only for rules and feedback.
        envelope = self.envelope or (
            parse_recorded_envelope(self.raw) if feedback or get_rule_index(settings).rules else _EMPTY_ENVELOPE
        )
        if not self.envelope and (settings.allow_senders or settings.rules):
            envelope = add_recorded_verification(self.raw, envelope, settings)
        signals = tuple(self.excerpt.signals.split())
        rules = match_rules(self.raw, envelope, settings, self.content_mask)
        if not feedback:
            return make_decision(self.scorer_verdict, self.raw, envelope, settings, (), signals, (), rules)

        # Step 5: apply feedback. It corrects the verdict that the recipient's own threshold gives.
        def resolve_verdict(recipient: bytes | None, verdict: Verdict, excerpt: Excerpt) -> Verdict:
            if rules and rules.has_threshold():
                threshold = rules.get_effects(recipient or None, excerpt.signals.split()).threshold
                verdict = adjust_score(verdict, 0, threshold) if threshold else verdict
            return feedback.resolve_verdict(recipient, verdict, excerpt)

        scored = self.scorer_verdict, self.excerpt
        shared = resolve_verdict(b"" if envelope.recipients else None, *scored)
        is_recipient_specific = (
            self.spoofed or (rules and rules.has_threshold()) or feedback.is_recipient_specific(*scored)
        )
        recipient_verdicts, recipient_signals = [], []
        for recipient in envelope.recipients if is_recipient_specific else ():
            verdict, excerpt = (
                self.spoofed if self.spoofed and feedback.is_name_spoofed(recipient, self.excerpt) else scored
            )
            recipient_verdicts.append(resolve_verdict(recipient, verdict, excerpt))
            recipient_signals.append(tuple(excerpt.signals.split()))
        # Step 6: apply rules and policy.
        return make_decision(
            shared, self.raw, envelope, settings, recipient_verdicts, signals, recipient_signals, rules
        )

    def explain(self, model: Model, settings: Settings) -> Explanation:
        from mailfilter.classifier.explanation import explain_score

        return explain_score(model, self.excerpt, settings.scorer, self.get_verdict())


def _add_signals(excerpt: Excerpt, names: list[str]) -> Excerpt:
    return excerpt._replace(signals=add_signals(excerpt.signals, names))


def _has_gtube(excerpt: Excerpt) -> bool:
    return GTUBE_TEXT in excerpt.text or GTUBE_TEXT in excerpt.subject


@cache
def _get_untrained_model() -> Model:
    return Model.create_empty(TokenizerConfig())
