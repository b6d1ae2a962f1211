"""Migrates the quarantine releases and corrections stored by version 1.0.0 to feedback records.

That version kept them in the last cells of the model table, which the next refit replaces.
"""

from contextlib import suppress

import numpy as np

from mailfilter.config.settings import Settings
from mailfilter.errors import DamagedError
from mailfilter.feedback.overrides import compute_identity_key
from mailfilter.feedback.records import FeedbackRecord
from mailfilter.store.feedback.database import begin_feedback_update
from mailfilter.store.ledger.queries import Ledger
from mailfilter.store.model import revisions
from mailfilter.store.model.model_file import ModelFile
from mailfilter.training.model_cache import get_model_path

_LEGACY_FEATURES_VERSION = 1
_LEGACY_OVERRIDE_CELL_COUNT = 1 << 18
_LEGACY_CELL_COUNT = (1 << 23) + _LEGACY_OVERRIDE_CELL_COUNT


def migrate_legacy_overrides(settings: Settings, ledger: Ledger) -> None:
    """Migrate a 1.0.0 model's overrides, if any. Idempotent: the old model is replaced only after this commits."""
    stored = None
    with suppress(ValueError, revisions.DamagedRevisionsError):
        if metadata := revisions.get_latest_metadata(ledger.database):
            if metadata.get("features") != _LEGACY_FEATURES_VERSION:
                return
            stored = revisions.apply_new_revisions(ledger.database, None, _LEGACY_CELL_COUNT)
    with suppress(DamagedError, OSError):
        stored = stored or ModelFile(get_model_path(settings.home)).stored_model
    if (
        stored
        and stored.metadata.get("features") == _LEGACY_FEATURES_VERSION
        and len(stored.table) == _LEGACY_CELL_COUNT
    ):
        # An entry is the first 62 bits of an identity, followed by a 2-bit Override.
        entries = [entry for entry in stored.table[-_LEGACY_OVERRIDE_CELL_COUNT:].view(np.uint64).tolist() if entry]
        with begin_feedback_update(settings) as feedback_store:
            feedback_store.put_records(
                FeedbackRecord(*compute_identity_key(entry.to_bytes(8)), entry & 3) for entry in entries
            )
