"""Stores the secret key that signs links to the web pages. Raises MailfilterError.

The key is in the database, so that a link works on every host that shares it. Backups exclude it: a copy of a backup
must not let anyone sign in, and a restore must not revalidate revoked links.
"""

import os

from mailfilter.config.settings import Settings
from mailfilter.store.db.database import Schema, Table, open_database

_KEY_TABLE = Table("links_key", {"id": "int", "secret": "blob"}, primary_key=("id",))
SCHEMA = Schema("links", 1, (_KEY_TABLE,))
_DATABASE_TIMEOUT = 10
_KEY_BYTES = 32


def load_key(settings: Settings) -> bytes | None:
    database = open_database(settings, SCHEMA, create=False, timeout=_DATABASE_TIMEOUT)
    if database is None:
        return None
    with database:
        return next((secret for (secret,) in database.query("SELECT secret FROM links_key")), None)


def load_or_create_key(settings: Settings, *, replace: bool = False) -> bytes:
    """Return the key, generating one if none exists or `replace` is set. Concurrent first calls get the same key."""
    conflict_action = "UPDATE SET secret = excluded.secret" if replace else "NOTHING"
    with (
        open_database(settings, SCHEMA, create=True, timeout=_DATABASE_TIMEOUT) as database,
        database.begin_write(_DATABASE_TIMEOUT),
    ):
        database.execute(f"{_KEY_TABLE.insert_sql} ON CONFLICT (id) DO {conflict_action}", (1, os.urandom(_KEY_BYTES)))
        return bytes(database.query("SELECT secret FROM links_key")[0][0])
