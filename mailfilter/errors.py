"""Errors that a user can act on. Each message is one line that gives the cause and, where known, the remedy."""


class MailfilterError(Exception):
    """The base class. Commands print its message without a traceback."""


class ConfigError(MailfilterError):
    """A setting has an unknown name or an invalid value."""


class TemporaryError(MailfilterError):
    """A retry may succeed: a store is locked, full or unreachable."""


class OverloadedError(TemporaryError):
    """A message has waited too long in one of the daemon's queues."""


class ServerRefusalError(TemporaryError):
    """A server refused a command. `suggested_delay` is the time that it asked to wait, in seconds, or 0."""

    suggested_delay = 0.0


class CredentialsError(MailfilterError):
    """A server definitely rejected a password or token."""


class DamagedError(MailfilterError):
    """Stored data is corrupt, or was written by a newer release. It is left unmodified."""
