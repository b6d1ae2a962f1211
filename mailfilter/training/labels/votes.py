"""Resolves the label of a message that was labeled more than once, by one labeler or by several. Never raises."""

from collections.abc import Sequence

from mailfilter.policy.users import ADMIN_USER
from mailfilter.store.ledger.queries import LedgerRow, Vote
from mailfilter.store.ledger.schema import LabelStrength
from mailfilter.training.examples import TrainingExample


def apply_vote(
    votes: Sequence[Vote], example: TrainingExample, *, is_sole_labeler: bool
) -> tuple[list[Vote], TrainingExample]:
    """Return `votes` with the vote of `example` applied, and `example`, marked as moved if its labeler changed class.

    If `is_sole_labeler` is true, the example overrides even an explicit label from the admin.
    """

    def is_own_vote(vote: Vote) -> bool:
        # The admin is the labeler for accounts without a known owner, as all accounts were in version 1.0.0.
        may_replace = vote.strength < LabelStrength.EXPLICIT or (is_sole_labeler and vote.spam != example.spam)
        return vote.labeler == example.labeler or (vote.labeler == ADMIN_USER and may_replace)

    previous_vote = max(filter(is_own_vote, votes), key=lambda vote: vote.strength, default=None)
    strength = example.strength
    if previous_vote and previous_vote.spam == example.spam:
        strength = max(strength, LabelStrength(previous_vote.strength))
    elif previous_vote and not example.is_explicit:
        # Only an explicit label overrides an explicit one. WEAK (filed by a filter) does not override WEAK_READ.
        if previous_vote.strength == LabelStrength.EXPLICIT or (
            strength == LabelStrength.WEAK and previous_vote.strength == LabelStrength.WEAK_READ
        ):
            return list(votes), example._replace(moved=False)
        if previous_vote.labeler != example.labeler:  # the earlier label may have come from another user's copy
            if strength < previous_vote.strength:
                return list(votes), example
        elif max(strength, previous_vote.strength) > LabelStrength.WEAK:
            strength = LabelStrength.IMPLICIT
            example = example._replace(strength=strength, moved=True)
    other_votes = [vote for vote in votes if not is_own_vote(vote)]
    return [*other_votes, Vote(example.labeler, int(example.spam), int(strength))], example


def select_winning_vote(votes: Sequence[Vote]) -> Vote:
    """Return the admin's explicit vote, or else one from the majority of the implicit and explicit votes.

    A tie is resolved as ham, since a false positive costs more than a false negative.
    """
    strong_votes = [vote for vote in votes if vote.strength >= LabelStrength.IMPLICIT]
    if not strong_votes:
        return max(votes, key=lambda vote: (not vote.spam, vote.strength))
    spam = 2 * sum(vote.spam for vote in strong_votes) > len(strong_votes)
    return max(
        strong_votes,
        key=lambda vote: (
            vote.labeler == ADMIN_USER and vote.strength == LabelStrength.EXPLICIT,
            vote.spam == spam,
            vote.strength,
        ),
    )


def select_secondary_votes(votes: Sequence[Vote]) -> list[Vote]:
    """Return the votes to store besides the winner. Omit weak votes, which the next folder scan would reproduce."""
    winner = select_winning_vote(votes)
    return [vote for vote in votes if vote is not winner and vote.strength >= LabelStrength.IMPLICIT]


def is_deliberate(label: Vote | LedgerRow) -> bool:
    """Return whether a user's action produced `label`. Reading a message counts in Junk, but not in the inbox."""
    return label.strength >= (LabelStrength.WEAK_READ if label.spam else LabelStrength.IMPLICIT)


def is_single_user_vote(votes: Sequence[Vote]) -> bool:
    """Return whether exactly one labeler, other than the admin, has a deliberate vote for the winning class."""
    spam = select_winning_vote(votes).spam
    labelers = [vote.labeler for vote in votes if vote.spam == spam and is_deliberate(vote)]
    return len(labelers) == 1 and labelers[0] != ADMIN_USER
