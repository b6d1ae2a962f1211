"""Synchronizes this host's model and lookup files with the database. Costs a few queries if nothing has changed.

Raises DamagedError if there is a model file but no ledger.
"""

import time
from contextlib import suppress
from typing import TYPE_CHECKING

from mailfilter.config.settings import Settings
from mailfilter.errors import DamagedError
from mailfilter.feedback.records import SECONDS_PER_DAY
from mailfilter.store.feedback.database import FeedbackStore, open_existing_feedback_store
from mailfilter.store.ledger.queries import open_existing_ledger
from mailfilter.store.model import revisions
from mailfilter.store.popular_domains import update_site_index
from mailfilter.store.verification_records import replicate_records
from mailfilter.text.tokenizer import TokenizerConfig
from mailfilter.training.model_cache import get_model_path, is_outdated, load_model, set_process_model
from mailfilter.training.tokenizer_settings import has_tokenizer_changed, load_tokenizer_config

# The training modules are imported lazily, since every command that scores mail imports this module.
if TYPE_CHECKING:
    from mailfilter.training.refit import Mapper

_EXPIRY_BATCH_SIZE = 5000


def sync_local_files(settings: Settings, timeout: float, *, follow_settings: bool, durable: bool = True) -> bool:
    """Return whether the model changed. With `follow_settings`, a changed segmenter or dictionary refits it."""
    path = get_model_path(settings.home)
    before = load_model(path).stored_model
    with open_existing_feedback_store(settings, timeout) as feedback_store:
        if feedback_store:
            _sync_feedback(feedback_store)
        _sync_model(settings, timeout, follow_settings, durable)
        if feedback_store and feedback_store.list_pending_examples(1):
            from mailfilter.training.pending import fit_pending

            fit_pending(settings, feedback_store, timeout, durable=durable)
    replicate_records(settings, timeout)
    update_site_index(settings)
    after = load_model(path).stored_model
    return (after and after.revision) != (before and before.revision)


def try_configured_tokenizer(settings: Settings, timeout: float, mapper: Mapper = map) -> bool:
    """If `settings` name a tokenizer that no training run has applied yet, fit a model with it for this process only.

    Store nothing. Return whether a model was fitted.
    """
    path, configured_tokenizer = get_model_path(settings.home), load_tokenizer_config(settings)
    model = load_model(path).model
    if not model or configured_tokenizer in (TokenizerConfig(), model.tokenizer_config):
        return False
    from mailfilter.training.transaction import Rollback, Transaction

    with open_existing_ledger(settings, timeout) as ledger:
        if not ledger or not has_tokenizer_changed(settings.home, configured_tokenizer):
            return False
        with suppress(Rollback), ledger.database.begin_write():
            if fitted_model := Transaction(settings, ledger, configured_tokenizer, mapper).commit_model():
                set_process_model(path, fitted_model)
            raise Rollback
    return True


def _sync_feedback(feedback_store: FeedbackStore) -> None:
    # Wait until a record is a day overdue, so that expired records are removed in batches, not continuously.
    if feedback_store.find_expired((now := time.time()) - SECONDS_PER_DAY, 1):
        with feedback_store.begin_update():
            feedback_store.remove_records(feedback_store.find_expired(now, _EXPIRY_BATCH_SIZE))
    feedback_store.publish_lookup_file(compact=True)


def _sync_model(settings: Settings, timeout: float, follow_settings: bool, durable: bool) -> None:
    path = get_model_path(settings.home)
    stored_model, model, problem = load_model(path)
    with open_existing_ledger(settings, timeout) as ledger:
        if ledger is None:
            if model or problem:
                raise DamagedError(
                    f"the ledger is missing, so {path} cannot be rebuilt; "
                    "restore a backup with `mailfilter restore`, or train again from scratch"
                )
            return
        must_refit = follow_settings and has_tokenizer_changed(settings.home, load_tokenizer_config(settings))
        try:
            if not stored_model or stored_model.revision != revisions.get_latest_revision(ledger.database):
                from mailfilter.training.transaction import publish_model

                must_refit |= not publish_model(settings, ledger, None, timeout, durable=durable)
        except revisions.DamagedRevisionsError:
            must_refit = True
    stored_model, model, _ = load_model(path)
    if must_refit or (stored_model and model and is_outdated(settings, stored_model)):
        from mailfilter.training.transaction import begin_transaction

        with begin_transaction(settings, timeout=timeout, follow_settings=follow_settings):
            pass
