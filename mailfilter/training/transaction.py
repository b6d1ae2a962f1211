"""One transaction on the ledger and the model.

The rows and the model delta are committed together, and this host's model file is written afterward. A crash in
between loses nothing: the next sync applies the delta.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from mailfilter.classifier.features import FEATURE_VERSION
from mailfilter.classifier.model import TABLE_SIZE, Model
from mailfilter.config.settings import Settings
from mailfilter.errors import MailfilterError
from mailfilter.feedback import recording
from mailfilter.policy.users import ADMIN_USER
from mailfilter.store.db.schema import require_version
from mailfilter.store.feedback import lookup_file
from mailfilter.store.feedback.database import (
    FeedbackStore,
    open_existing_feedback_store,
    open_or_create_feedback_store,
)
from mailfilter.store.files import translate_os_errors
from mailfilter.store.ledger.queries import Ledger, open_existing_ledger, open_or_create_ledger
from mailfilter.store.model import model_file, revisions
from mailfilter.store.model.model_file import StoredModel
from mailfilter.text.tokenizer import TokenizerConfig
from mailfilter.training.examples import TrainingExample
from mailfilter.training.model_cache import deserialize_model, get_model_path, is_outdated, load_model
from mailfilter.training.refit import Mapper, calibrate_model, refit_model
from mailfilter.training.tokenizer_settings import (
    get_library_versions,
    has_tokenizer_changed,
    load_tokenizer_config,
    record_tokenizer,
)
from mailfilter.training.upgrade import migrate_legacy_overrides

# Seconds to wait for the training lock. Refitting a full ledger takes about a minute.
TRAINING_LOCK_TIMEOUT = 600.0


class Rollback(Exception):
    """Raised inside a transaction, and suppressed outside it, to discard its changes."""


class Transaction:
    """`model` is a private copy of the latest model. Set `is_model_changed` to publish it.

    Set `has_erased_text` to purge deleted message text from the database files after the commit.
    If `tokenizer` is given and differs from the model's, the model is refitted with it.
    """

    def __init__(self, settings: Settings, ledger: Ledger, tokenizer: TokenizerConfig | None, mapper: Mapper) -> None:
        self.ledger = ledger
        self.mapper = mapper
        self.is_model_changed = self.has_erased_text = self.is_refitted = self._is_calibrated = False
        self.pending_feedback: list[tuple[TrainingExample, bool]] = []
        self._withdrawn_feedback: list[tuple[bytes, str]] = []
        self._withdrawn_users: list[str] = []
        self._settings = settings
        self._lookup_table = lookup_file.load(settings.home / lookup_file.FILE_NAME)
        try:
            self._base_model = load_latest_model(ledger, load_model(get_model_path(settings.home)).stored_model)
        except revisions.DamagedRevisionsError:
            self._base_model, self.is_model_changed = None, True
        base = self._base_model
        stored_tokenizer = base and TokenizerConfig(base.metadata["segmenter"], base.dictionary)
        tokenizer_config = tokenizer or stored_tokenizer or load_tokenizer_config(settings)
        if base and tokenizer_config == stored_tokenizer and not is_outdated(settings, base):
            self.model = deserialize_model(base._replace(table=base.table.copy()))
            self._library_versions = base.metadata["libraries"]
            return
        self.model, self._library_versions = Model.create_empty(tokenizer_config), get_library_versions()
        if base or ledger.get_last_row_number():
            self.refit()

    def refit(self) -> None:
        refit_model(self.model, self.ledger, self.mapper)
        self.is_model_changed = self.is_refitted = True
        self._library_versions = get_library_versions()

    def record_feedback(self, example: TrainingExample, correction: bool) -> None:
        """Queue a user's feedback on `example`. If `correction` is true, it overrides that message's verdict."""
        self.pending_feedback.append((example, correction))

    def is_own_mail(self, example: TrainingExample) -> bool:
        """Return whether mailfilter itself sent the message, such as a digest. Such mail is never learned."""
        return recording.is_self_sent(example.fingerprint, self._lookup_table)

    def remove_feedback(self, identities: Sequence[bytes], labeler: str = ADMIN_USER) -> None:
        """Undo `record_feedback` for `identities`: that of `labeler`, or of all users if `labeler` is the admin."""
        self._withdrawn_feedback += [(identity, labeler) for identity in identities]
        if identities:
            self.is_model_changed = self.has_erased_text = True

    def remove_user_feedback(self, labeler: str) -> None:
        """Remove the corrections and preferences of `labeler`. Mail released to them still bypasses the filter."""
        self._withdrawn_users.append(labeler)

    def finalize_model(self) -> None:
        """Calibrate the model and update its vocabulary size, so that it scores as it will once published."""
        if not self._is_calibrated:
            calibrate_model(self.model, self.ledger)
            self._is_calibrated = True
        self.model.update_vocabulary_size()

    def commit_model(self) -> StoredModel | None:
        if not self.is_model_changed:
            return self._base_model
        model, database = self.model, self.ledger.database
        self.finalize_model()
        metadata = model.metadata._replace(fitted_at=database.get_current_time()).to_dict()
        metadata |= {"libraries": self._library_versions}
        base = None if self.is_refitted else self._base_model
        return revisions.append_revision(database, base, metadata, model.table, model.tokenizer_config.dictionary)

    def has_feedback_changes(self) -> bool:
        if self._withdrawn_feedback or self._withdrawn_users:
            return True
        return any(
            correction or example.labeler or self._lookup_table.size for example, correction in self.pending_feedback
        )

    def commit_feedback(self, store: FeedbackStore) -> None:
        recording.remove_message_feedback(store, self._withdrawn_feedback)
        for user in self._withdrawn_users:
            recording.remove_user_feedback(store, user)
        recording.record_feedback(store, self._settings, self.pending_feedback)


@contextmanager
def begin_transaction(
    settings: Settings,
    mapper: Mapper = map,
    timeout: float = TRAINING_LOCK_TIMEOUT,
    *,
    rebuild: bool = False,
    follow_settings: bool = True,
    durable: bool = True,
) -> Iterator[Transaction]:
    """Yield a Transaction and commit it on exit. With `follow_settings`, a changed tokenizer setting causes a refit.

    `rebuild` forces a refit, with this host's segmenter and dictionary if any are configured.
    """
    home, path = settings.home, get_model_path(settings.home)
    configured = load_tokenizer_config(settings) if follow_settings else None
    _ensure_model_file(settings, timeout)
    with open_or_create_ledger(settings, timeout) as ledger, ExitStack() as connections:
        store = None
        # Feedback is written before the ledger commits and committed just after it, so a failure rolls back both.
        with ExitStack() as feedback_transaction, ledger.database.begin_write():
            migrate_legacy_overrides(settings, ledger)
            should_apply_tokenizer = configured and (
                has_tokenizer_changed(home, configured) or (rebuild and configured != TokenizerConfig())
            )
            transaction = Transaction(settings, ledger, configured if should_apply_tokenizer else None, mapper)
            if rebuild and not transaction.is_refitted:
                transaction.refit()
            yield transaction
            committed_model = transaction.commit_model()
            if committed_model and transaction.is_model_changed:
                with translate_os_errors("write", path):
                    model_file.require_free_space(path, committed_model, load_model(path).stored_model)
            if transaction.has_feedback_changes():
                store = connections.enter_context(open_or_create_feedback_store(settings, timeout))
                store.publish_lookup_file()
                feedback_transaction.enter_context(store.begin_update(0))
                transaction.commit_feedback(store)
        try:
            publish_model(settings, ledger, committed_model, timeout, durable=durable)
            if store:
                store.publish_lookup_file()
            record_tokenizer(home, configured)
        finally:
            for database in (ledger.database, store and store.database):
                if database and transaction.has_erased_text:
                    database.purge_deleted_data()


def has_ledger(settings: Settings) -> bool:
    """Return whether a ledger exists or an example is pending."""
    with open_existing_ledger(settings, TRAINING_LOCK_TIMEOUT) as ledger:
        if ledger:
            return True
    with open_existing_feedback_store(settings, TRAINING_LOCK_TIMEOUT) as store:
        return bool(store and store.list_pending_examples(1))


def require_ledger(settings: Settings) -> None:
    if not has_ledger(settings):
        location = "the database" if settings.database else settings.home
        raise MailfilterError(f"there is no ledger in {location}; run `mailfilter train` or `mailfilter restore` first")


def load_latest_model(ledger: Ledger, cached_model: StoredModel | None) -> StoredModel | None:
    """Return the latest revision, or None if there is none. One with an older feature version has no table."""
    with ledger.database.begin_read():
        # Check the version first: another release's table may have a different size and be mistaken for corruption.
        with suppress(ValueError):
            metadata = revisions.get_latest_metadata(ledger.database)
            version = metadata.get("features", FEATURE_VERSION)
            require_version(f"the model in {ledger.database.name}", max(version, FEATURE_VERSION), FEATURE_VERSION)
            if version != FEATURE_VERSION:
                return model_file.EMPTY_MODEL._replace(
                    metadata=metadata, dictionary=revisions.get_dictionary(ledger.database)
                )
        return revisions.apply_new_revisions(
            ledger.database, cached_model if cached_model and cached_model.revision.token else None, TABLE_SIZE
        )


def publish_model(
    settings: Settings, ledger: Ledger, cached_model: StoredModel | None, timeout: float, *, durable: bool = True
) -> bool:
    """Write the ledger's latest model to the model file. Return False if a refit is required first."""
    path = get_model_path(settings.home)
    with model_file.lock_mapped_files(path, timeout):
        file_model = load_model(path).stored_model
        latest_model = load_latest_model(ledger, cached_model or file_model)
        if latest_model is None and not ledger.get_last_row_number():
            latest_model = model_file.EMPTY_MODEL
        elif latest_model is None or latest_model.metadata["features"] != FEATURE_VERSION:
            return False
        if file_model is None or file_model.revision != latest_model.revision:
            model_file.write(path, latest_model, file_model, durable=durable)
    return True


def _ensure_model_file(settings: Settings, timeout: float) -> None:
    """Create an empty model file before the ledger, or the model would be reported missing until the first commit."""
    path = get_model_path(settings.home)
    if not any(load_model(path)):
        with model_file.lock_mapped_files(path, timeout):
            if not path.exists():
                model_file.write(path, model_file.EMPTY_MODEL)
