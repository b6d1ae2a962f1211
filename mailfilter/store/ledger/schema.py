"""The ledger's tables, their enumerated values, and the migrations from earlier versions."""

from enum import IntEnum

from mailfilter.store.db.database import Migration, Schema, SqlExecutor, Table
from mailfilter.store.model.revisions import REVISIONS_TABLE


class LabelStrength(IntEnum):
    """The reliability of a label, by the action that produced it. Values below IMPLICIT are weak labels."""

    WEAK = 1  # the message is in the folder that a filter delivered it to
    WEAK_READ = 2  # a user read it and did not move it
    IMPLICIT = 3  # a user moved it against the verdict, or answered, flagged or filed it
    EXPLICIT = 4  # a user labeled it as spam or ham

    @property
    def display_name(self) -> str:
        """The name in user-facing output, which does not distinguish WEAK from WEAK_READ."""
        return _STRENGTH_DISPLAY_NAMES[self]


class ExampleState(IntEnum):
    """Whether a row is part of the model, and if not, why."""

    TOMBSTONE = 0  # the excerpt has expired, or the message was forgotten
    FITTED = 1
    EXCLUDED = 2  # a weak label that the rest of the ledger does not support
    UNCONFIRMED = 3  # one user's label that the model disputes, and that no other labeler has confirmed

    @property
    def display_name(self) -> str:
        return _STATE_DISPLAY_NAMES[self]


# These strings are public output, and must not change when a member is renamed.
_STRENGTH_DISPLAY_NAMES = {
    LabelStrength.WEAK: "left",
    LabelStrength.WEAK_READ: "left",
    LabelStrength.IMPLICIT: "done",
    LabelStrength.EXPLICIT: "stated",
}
_STATE_DISPLAY_NAMES = {
    ExampleState.TOMBSTONE: "emptied",
    ExampleState.FITTED: "fitted",
    ExampleState.EXCLUDED: "set-aside",
    ExampleState.UNCONFIRMED: "awaiting",
}


MESSAGES_TABLE = Table(
    "ledger_messages",
    {
        "identity": "blob",
        "number": "int",
        "kept": "int",
        "spam": "int",
        "strength": "int",
        "teacher": "text",
        "corrected": "int",
        "seconded": "int",
        "reviewed": "int",
        "learned": "real",
        "origin": "blob",
        "margin": "real",
        "novelty": "real",
        "excerpt": "blob",
    },
    primary_key=("identity",),
    indexes=(
        ("kept", "spam", "number", "margin", "strength", "corrected", "reviewed"),
        ("teacher",),
        ("corrected", "learned"),
    ),
)
# Labels for a message from labelers other than the one in its ledger_messages row (the `teacher` column).
VOTES_TABLE = Table(
    "ledger_votes",
    {"identity": "blob", "teacher": "text", "spam": "int", "strength": "int"},
    primary_key=("identity", "teacher"),
    indexes=(("teacher",),),
)
# Maps a location hash (the `mark` column) to the message there, so that a later run need not read it again.
LOCATIONS_TABLE = Table("ledger_sightings", {"mark": "int", "identity": "blob"}, primary_key=("mark",))

_MESSAGES_TABLE_V1 = Table(
    "ledger_messages",
    {
        "identity": "blob",
        "number": "int",
        "kept": "int",
        "spam": "int",
        "stated": "int",
        "corrected": "int",
        "learned": "real",
        "origin": "blob",
        "margin": "real",
        "excerpt": "blob",
    },
    primary_key=("identity",),
    indexes=(("kept", "spam", "number", "margin"),),
)


def _migrate_label_strengths(database: SqlExecutor) -> None:
    """Set label strengths. Version 1 does not record user actions on a folder's mail, so those labels start as WEAK.

    Clearing the locations makes the next run reread the folders, and set each label's strength or withdraw it.
    """
    database.execute(f"UPDATE ledger_messages SET strength = {LabelStrength.EXPLICIT:d} WHERE stated = 1")
    database.execute("DELETE FROM ledger_sightings")


_MIGRATION_TO_V2 = Migration(
    (_MESSAGES_TABLE_V1, LOCATIONS_TABLE, REVISIONS_TABLE),
    _migrate_label_strengths,
    {
        "ledger_messages.strength": f"{LabelStrength.WEAK:d}",
        "ledger_messages.teacher": "''",
        "ledger_messages.seconded": "0",
        "ledger_messages.reviewed": "0",
    },
)
_MESSAGES_TABLE_V2 = MESSAGES_TABLE._replace(
    columns={name: column_type for name, column_type in MESSAGES_TABLE.columns.items() if name != "novelty"}
)
_MIGRATION_TO_V3 = Migration(
    (_MESSAGES_TABLE_V2, VOTES_TABLE, LOCATIONS_TABLE, REVISIONS_TABLE), defaults={"ledger_messages.novelty": "0"}
)
SCHEMA = Schema(
    "ledger", 3, (MESSAGES_TABLE, VOTES_TABLE, LOCATIONS_TABLE, REVISIONS_TABLE), (_MIGRATION_TO_V2, _MIGRATION_TO_V3)
)
