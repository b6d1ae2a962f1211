"""Infers an account's root directory and owner from the directory layout. Never raises.

The layouts are the usual ones: /home/li/Maildir, /var/vmail/example.org/li, with or without Maildir below it,
/var/vmail/li@example.org and /var/mail/li.
"""

import os
import re
from contextlib import suppress

from mailfilter.sources.entry import FolderRole
from mailfilter.sources.local import maildir
from mailfilter.sources.roles import get_role_by_name

is_domain = re.compile(r"(?:[a-z0-9-]+\.)+(?!(?:mbox|sbd)$)(?:[a-z]{2,}|xn--[a-z0-9-]+)").fullmatch
is_address = re.compile(r"[^@\s.][^@\s]*@[\w-]+(?:\.[\w-]+)+").fullmatch
_is_mail_root = re.compile(r"(?i)\.?maildir|mail").fullmatch
is_spool = re.compile(r"/(?:var/mail|spool/mail|vmail|vhosts)$").search
_HOME_DIRECTORY_PATTERN = re.compile(r"/(?:home|Users)/(?!vmail/)([^/]+)/")


def is_account_root(path: str) -> bool:
    """Return whether the absolute `path` is the root of one user's folders, not a folder or a tree of accounts."""
    parent, name = os.path.split(path)
    if not os.path.isdir(path):
        return bool(is_spool(parent))
    if get_role_by_name(name) != FolderRole.UNKNOWN:
        return False
    children = []
    with suppress(OSError):  # the caller's own listing reports the error
        children = os.listdir(path)
    if maildir.is_maildir(path):
        has_subfolders = any(child[0] == "." and maildir.is_maildir(f"{path}/{child}") for child in children)
        has_account_name = (
            _is_mail_root(name) or is_address(name) or is_domain(os.path.basename(parent)) or is_spool(parent)
        )
        return bool(has_subfolders or has_account_name)
    return any(get_role_by_name(child.removesuffix(".mbox")) == FolderRole.INBOX for child in children)


def infer_owner(path: str, *, is_named_after_owner: bool = False) -> str:
    """Return the login or address implied by an account's absolute `path`, or ""."""
    parent, name = os.path.split(path)
    if name.startswith(".") and maildir.is_maildir(parent):  # one folder of a Maildir++
        return infer_owner(parent)
    if _is_mail_root(name) and not is_spool(path):
        # Only a directory named Maildir is reliably a direct child of one named after its owner.
        return infer_owner(parent, is_named_after_owner=name.lower() != "mail")
    if is_address(name):
        return name
    if get_role_by_name(name) != FolderRole.UNKNOWN and not is_named_after_owner:
        return infer_owner(parent)
    if is_domain(domain := os.path.basename(parent)):
        return f"{name}@{domain}"
    if is_spool(parent) and not is_domain(name):
        return name
    if is_named_after_owner:
        return name
    return home_match[1] if (home_match := _HOME_DIRECTORY_PATTERN.search(f"{path}/")) else ""
