"""The schemas included in a backup. The history is excluded: it is a log, and nothing is derived from it."""

from mailfilter.store.feedback import database as feedback_database
from mailfilter.store.ledger import schema as ledger_schema
from mailfilter.store.quarantine import schema as quarantine_schema

BACKUP_SCHEMAS = (ledger_schema.SCHEMA, quarantine_schema.SCHEMA, feedback_database.SCHEMA)
