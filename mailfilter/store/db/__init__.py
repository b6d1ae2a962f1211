"""SQLite and PostgreSQL behind one interface, and migrations."""
