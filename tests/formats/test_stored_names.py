"""Snapshots of the names that are stored or printed. Renaming an identifier must not change any of them."""

from mailfilter.classifier.metadata import ModelMetadata
from mailfilter.setup import execution
from mailfilter.store import digest_lock, history, signing_key, sort_state, verification_records
from mailfilter.store.backup.schemas import BACKUP_SCHEMAS
from mailfilter.store.ledger.schema import ExampleState, LabelStrength
from mailfilter.store.quarantine import trash

# Each table's column names in order, by schema name and format version.
EXPECTED_COLUMNS = {
    ("ledger", 1): {
        "ledger_messages": "identity number kept spam stated corrected learned origin margin excerpt",
        "ledger_sightings": "mark identity",
        "ledger_revisions": "number token snapshot size facts dictionary cells",
    },
    ("ledger", 2): {
        "ledger_messages": (
            "identity number kept spam strength teacher corrected seconded reviewed learned origin margin excerpt"
        ),
        "ledger_votes": "identity teacher spam strength",
        "ledger_sightings": "mark identity",
        "ledger_revisions": "number token snapshot size facts dictionary cells",
    },
    ("ledger", 3): {
        "ledger_messages": (
            "identity number kept spam strength teacher corrected seconded reviewed learned origin margin novelty "
            "excerpt"
        ),
        "ledger_votes": "identity teacher spam strength",
        "ledger_sightings": "mark identity",
        "ledger_revisions": "number token snapshot size facts dictionary cells",
    },
    ("quarantine", 1): {
        "quarantine_entries": "id received sender recipients subject score size claimed_until",
        "quarantine_mail": "id raw",
        "quarantine_totals": "id messages bytes shortfall",
    },
    ("quarantine", 2): {
        "quarantine_entries": (
            "id received sender recipients subject score size claimed_until author author_name "
            "reason signals sender_terms recipient_terms subject_terms"
        ),
        "quarantine_mail": "id raw",
        "quarantine_copies": "entry recipient notified",
        "quarantine_totals": "id messages bytes shortfall",
    },
    ("people", 1): {
        "people_statements": "bucket item value person sender identity made expires",
        "people_changes": "number token entries",
        "people_lessons": "number identity spam origin teacher fingerprint excerpt",
    },
    ("history", 1): {
        "history_messages": (
            "sender_terms recipient_terms subject_terms time sender recipients author author_name "
            "subject score verdict reason signals action reply quarantine_id outgoing old_verdict "
            "id"
        ),
        "history_counts": "hour domain outcome messages",
    },
    ("sort", 1): {
        "sort_folders": "account folder state",
        "sort_copies": "account mark message flags verdict written",
        "sort_messages": "account message verdict arrived written",
        "sort_moves": "account mark message source validity written",
    },
    ("sort", 2): {
        "sort_folders": "account folder state",
        "sort_copies": "account mark message flags verdict written",
        "sort_messages": "account message verdict arrived written",
        "sort_moves": "account mark message source validity written",
        "sort_accounts": "account ledger_time ledger_count day downloaded bootstrapping",
    },
    ("links", 1): {
        "links_key": "id secret",
    },
    ("verification", 1): {
        "verification_batches": "number records",
    },
    ("digest", 1): {},
    ("trash", 1): {
        "trash_entries": (
            "deletion owner deleted id received sender recipients subject score size claimed_until author author_name "
            "reason signals"
        ),
        "trash_mail": "id raw",
    },
}
STORED_METADATA = {
    "ham": 1,
    "spam": 2,
    "ham_words": 3,
    "spam_words": 4,
    "vocabulary": 5,
    "second_stage": (-0.5, 9.0, -2.0, {"html_only": 0.25}),
    "ham_lost": 0.07,
    "spam_missed": 0.08,
    "least_missed": 0.09,
    "refit_ham": 10,
    "refit_spam": 11,
    "changes": 12,
    "fitted": 13.0,
    "features": 14,
    "segmenter": "jieba",
}


def test_table_and_column_names_match_snapshot():
    schemas = (*BACKUP_SCHEMAS, history.SCHEMA, sort_state.SCHEMA, signing_key.SCHEMA, digest_lock.SCHEMA)
    schemas += (verification_records.SCHEMA, trash.SCHEMA)
    columns = {
        (schema.name, version): {table.name: " ".join(table.columns) for table in schema.get_tables(version)}
        for schema in schemas
        for version in range(schema.oldest_version, schema.version + 1)
    }
    assert columns == EXPECTED_COLUMNS


def test_model_metadata_keys_match_snapshot():
    metadata = ModelMetadata(*STORED_METADATA.values())
    assert list(metadata.to_dict().items()) == list(STORED_METADATA.items())
    assert ModelMetadata.from_dict(STORED_METADATA) == metadata


def test_model_metadata_serializes_every_field():
    assert tuple(ModelMetadata().to_dict().values()) == ModelMetadata()


def test_model_metadata_defaults_missing_keys_and_ignores_unknown_keys():
    assert ModelMetadata.from_dict({"ham": 3, "libraries": "unicode-16.0.0"}) == ModelMetadata(3)


def test_label_strength_codes_and_display_names_match_snapshot():
    assert {strength.value: strength.display_name for strength in LabelStrength} == {
        1: "left",
        2: "left",
        3: "done",
        4: "stated",
    }


def test_example_state_codes_and_display_names_match_snapshot():
    expected = {0: "emptied", 1: "fitted", 2: "set-aside", 3: "awaiting"}
    assert {state.value: state.display_name for state in ExampleState} == expected


def test_journal_component_names_match_snapshot():
    expected = {"units", "daemon", "group member", "settings", "postfix", "dovecot", "delivery rule", "crontab"}
    assert execution._COMPONENTS.keys() == expected
