"""Memory-maps this host's model once per process, and again whenever its file changes. Loading never raises."""

import os
from pathlib import Path
from typing import NamedTuple

from mailfilter.classifier.features import FEATURE_VERSION
from mailfilter.classifier.metadata import ModelMetadata
from mailfilter.classifier.model import TABLE_SIZE, Model
from mailfilter.config.settings import Settings
from mailfilter.errors import DamagedError
from mailfilter.store.model import model_file
from mailfilter.store.model.model_file import ModelFile, StoredModel
from mailfilter.training.tokenizer_settings import has_library_version_changed


class LoadedModel(NamedTuple):
    """`model` is None if there is no usable file. `problem` then gives the reason, unless nothing was ever trained."""

    stored_model: StoredModel | None = None
    model: Model | None = None
    problem: str = ""


def get_model_path(home: Path) -> Path:
    return home / model_file.FILE_NAME


def load_model(path: Path) -> LoadedModel:
    if path in _process_models:
        return _process_models[path]
    try:
        file_stat = os.stat(path)
        return _load_cached(path, file_stat)
    except FileNotFoundError:
        if os.path.exists(path.with_name("ledger.sqlite")):
            return LoadedModel(problem=f"{path} is missing; run `mailfilter rebuild`")
        return LoadedModel()
    except OSError as error:
        remedy = "; run mailfilter as the directory's owner" if isinstance(error, PermissionError) else ""
        return LoadedModel(problem=f"cannot read {path}: {error.strerror}{remedy}")


def set_process_model(path: Path, stored: StoredModel) -> None:
    """Make `load_model(path)` return the in-memory model `stored`, in this process and those that it forks."""
    _process_models[path] = LoadedModel(stored, deserialize_model(stored))


def deserialize_model(stored: StoredModel) -> Model:
    return Model(stored.table, ModelMetadata.from_dict(stored.metadata), stored.dictionary)


def is_outdated(settings: Settings, stored: StoredModel) -> bool:
    """Return whether this host would extract different features than those that `stored` was fitted to."""
    return stored.metadata["features"] != FEATURE_VERSION or has_library_version_changed(
        settings.home, stored.metadata.get("libraries")
    )


_process_models: dict[Path, LoadedModel] = {}
_cache: dict[Path, tuple[os.stat_result, ModelFile | None, LoadedModel]] = {}


def _load_cached(path: Path, file_stat: os.stat_result) -> LoadedModel:
    cached_stat, file, loaded = _cache.get(path, (None, None, LoadedModel()))
    is_same_file = cached_stat is not None and (cached_stat.st_ino, cached_stat.st_size) == (
        file_stat.st_ino,
        file_stat.st_size,
    )
    is_modified = is_same_file and file is not None and file.has_changed()
    if cached_stat and is_same_file and not is_modified and cached_stat.st_ctime_ns == file_stat.st_ctime_ns:
        return loaded
    # Each entry holds a memory map and a file descriptor, so evict the entries of deleted files.
    for cached_path in _cache.copy():  # other threads may modify the cache concurrently
        if not os.path.exists(cached_path):
            _cache.pop(cached_path, None)
    try:
        # A file that mailfilter has just updated in place does not need to be verified again.
        if file and (is_modified or (is_same_file and not file.stored_model.revision.token)):
            file = file.reload_header()
        else:
            file = ModelFile(path)
        stored = file.stored_model
        if stored.revision.number and (
            stored.metadata["features"] != FEATURE_VERSION or len(stored.table) != TABLE_SIZE
        ):
            raise DamagedError(f"{path} comes from another release")
        loaded = LoadedModel(stored, deserialize_model(stored) if stored.revision.number else None)
    except DamagedError as error:
        file, loaded = None, LoadedModel(problem=f"{error}; run `mailfilter rebuild`")
    _cache[path] = file_stat, file, loaded
    return loaded
