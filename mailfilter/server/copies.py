"""Groups a message's recipients into the copies that their decisions require. Pure, and never raises."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from mailfilter.policy.decision import Decision


class Copy(NamedTuple):
    """One copy of a message. `indices` are those of its recipients in the envelope."""

    decision: Decision
    indices: list[int]


def plan_copies_per_decision(decisions: Sequence[Decision]) -> list[Copy]:
    """Return a copy for each distinct decision, for a protocol with a reply per recipient."""
    return _group_recipients(decisions, lambda decision: _replace_recipient_note(decision, ""))


def plan_copies_per_destination(decisions: Sequence[Decision]) -> list[Copy]:
    """Return a copy for each destination (diverted, Junk, inbox) in that order, for a protocol with a single reply.

    Return no copies if one shared copy serves all recipients. A single reply cannot reject only some recipients, so
    those get a tagged copy.
    """
    copies = _group_recipients(
        [decision._replace(action="tag") if decision.action == "reject" else decision for decision in decisions],
        _get_destination_key,
    )
    return sorted(copies, key=lambda copy: _get_destination_key(copy.decision)) if len(copies) > 1 else []


def _get_destination_key(decision: Decision) -> tuple[bool, bool, str]:
    tag = decision.tag
    is_flagged = tag.write_mode == "all" and (tag.verdict == "spam" or tag.flagged_upstream)
    return decision.action == "tag", not is_flagged, decision.action


def _group_recipients(decisions: Sequence[Decision], get_key: Callable[[Decision], Hashable]) -> list[Copy]:
    """Group by `get_key`. A group gets its lowest-scoring decision, preferring one that no list or rule affected."""
    indices_by_key: dict[Hashable, list[int]] = {}
    for index, decision in enumerate(decisions):
        indices_by_key.setdefault(get_key(decision), []).append(index)
    copies = []
    for indices in indices_by_key.values():
        group = [decisions[index] for index in indices]
        shared = min(group, key=lambda decision: (bool(decision.matched_list), len(decision.rules), decision.score))
        names = ",".join(text for decision in group for key, text in decision.tag.notes if key == "for")
        copies.append(Copy(_replace_recipient_note(shared, names), indices))
    return copies


def _replace_recipient_note(decision: Decision, names: str) -> Decision:
    """Set the `for` note, which lists the original recipients of a redirected copy."""
    notes = tuple((key, names if key == "for" else text) for key, text in decision.tag.notes)
    return decision._replace(tag=decision.tag._replace(notes=notes))
