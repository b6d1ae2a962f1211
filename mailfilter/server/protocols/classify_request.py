"""Answers the verb CLASSIFY, with which the `classify` command has stored mail scored. Raises MailfilterError.

The body is the messages, concatenated, and the field `Sizes` gives their lengths. The response is JSON, with a row for
each. Unlike arriving mail, they are not verified, counted, logged or recorded.
"""

import json
import re
from itertools import accumulate, pairwise

from mailfilter.app.classified_message import summarize_decision
from mailfilter.app.classify import attach_recorded_envelope
from mailfilter.config.loading import compute_settings_digest
from mailfilter.config.settings import Settings
from mailfilter.config.sockets import CLASSIFY_CONNECTION_COUNT
from mailfilter.errors import MailfilterError
from mailfilter.extraction import extract_excerpts
from mailfilter.server.memory import MAX_SMALL_MESSAGE_SIZE, MESSAGE_COPY_COUNT
from mailfilter.server.protocols.client_settings import get_client_engine
from mailfilter.server.service import Service
from mailfilter.store import popular_domains
from mailfilter.store.feedback.database import open_existing_feedback_store
from mailfilter.store.ledger.queries import open_existing_ledger
from mailfilter.store.model.revisions import get_latest_revision
from mailfilter.training.model_cache import get_model_path, is_outdated, load_model
from mailfilter.training.tokenizer_settings import has_tokenizer_changed, load_tokenizer_config

_SIZES_PATTERN = re.compile(r"[0-9]{1,10}(?: [0-9]{1,10}){0,255}")
_DATABASE_TIMEOUT = 4.0


def has_spare_capacity(service: Service, fields: dict[str, str], header_size: int) -> bool:
    """Return whether the request's body can be read without causing arriving mail to be deferred."""
    content_length, settings = fields.get("content-length", ""), service.settings
    if not re.fullmatch(r"[0-9]{1,18}", content_length) or int(content_length) > settings.max_size:
        return False
    size = header_size + int(content_length)
    # The command sends several requests at once, and an arriving message is admitted only if twice its size is free.
    required_bytes = MESSAGE_COPY_COUNT * (CLASSIFY_CONNECTION_COUNT * size + 2 * settings.max_size)
    free_bytes = settings.memory_limit - service.counters.get_total("memory")
    return size <= MAX_SMALL_MESSAGE_SIZE or required_bytes <= free_bytes


async def handle_classify_request(service: Service, fields: dict[str, str], body: bytes) -> bytes:
    sizes = fields.get("sizes", "")
    offsets = [0, *accumulate(map(int, sizes.split()))] if _SIZES_PATTERN.fullmatch(sizes) else []
    if offsets[-1:] != [len(body)]:
        raise MailfilterError("Sizes must list up to 256 lengths that add up to Content-length")
    raws = [body[start:end] for start, end in pairwise(offsets)]
    engine = get_client_engine(fields.get("options", ""), "private", service.settings)

    def classify() -> bytes:
        # The command then scores by itself, and reports any problem with the model.
        if fields.get("settings") != compute_settings_digest(engine.settings) or engine.model_state().problem:
            raise MailfilterError("the daemon has other settings, or no usable model")
        if not _is_home_synchronized(engine.settings):
            raise MailfilterError("the model is not synchronized with the ledger or the settings")
        messages = [attach_recorded_envelope(raw, fields.get("user", ""), engine.settings) for raw in raws]
        decisions = engine.decide_many(messages, extract_excerpts(messages, engine.settings))
        return json.dumps(list(map(summarize_decision, decisions))).encode()

    return await service.scheduler.run_stored_batch(raws, classify)


def _is_home_synchronized(settings: Settings) -> bool:
    """Return whether `create_synced_filter`, which the command would call, would neither change a score nor warn."""
    stored_model, model, _ = load_model(get_model_path(settings.home))
    try:
        with open_existing_feedback_store(settings, _DATABASE_TIMEOUT) as feedback_store:
            if feedback_store and (feedback_store.list_pending_examples(1) or feedback_store.publish_lookup_file()):
                return False
        with open_existing_ledger(settings, _DATABASE_TIMEOUT) as ledger:
            if not (ledger and stored_model and model):
                return False
            is_latest_revision = stored_model.revision == get_latest_revision(ledger.database)
        return (
            is_latest_revision
            and not is_outdated(settings, stored_model)
            and not has_tokenizer_changed(settings.home, load_tokenizer_config(settings))
            and popular_domains.is_site_index_current(settings)
        )
    except OSError:
        return False
