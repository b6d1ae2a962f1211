"""Refits the model from the ledger. Raises MailfilterError if there is no ledger."""

from mailfilter.classifier.metadata import ModelMetadata
from mailfilter.concurrency.progress import map_with_progress
from mailfilter.engine import Filter
from mailfilter.training.transaction import require_ledger


def rebuild_model(engine: Filter) -> ModelMetadata:
    require_ledger(engine.settings)
    with engine.begin_training(map_with_progress, rebuild=True) as transaction:
        return transaction.model.metadata
