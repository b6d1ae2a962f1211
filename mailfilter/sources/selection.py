"""Selects the folders of an account to list, and derives the label of each. Never raises."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import NamedTuple

from mailfilter.sources.entry import Batch, FolderRole
from mailfilter.sources.roles import HAM_ROLES, resolve_folder_role


class FolderSelection(NamedTuple):
    """Listing options for one account. `extra_roles` are roles whose mail is listed although it has no label."""

    extra_roles: Collection[FolderRole] = ()
    exclude: Sequence[str] = ()
    folders_only: bool = False
    account: str = ""
    owner: str = ""

    def create_folder_batch(self, origin: str, name: str, levels: Sequence[FolderRole]) -> Batch:
        """Return an empty batch for a folder. `levels` are the roles of its ancestors and its own."""
        role = FolderRole.EXCLUDED if self._is_excluded(origin, name) else resolve_folder_role(levels)
        spam = False if role in HAM_ROLES else True if role == FolderRole.JUNK else None
        return Batch(
            origin,
            [],
            spam,
            name=name,
            skip_reason=role.value if spam is None else "",
            role=role,
            is_role_inferred=levels[-1] == FolderRole.UNKNOWN,
            account=self.account,
            owner=self.owner,
        )

    def should_list_entries(self, folder: Batch) -> bool:
        return not self.folders_only and (not folder.skip_reason or folder.role in self.extra_roles)

    def _is_excluded(self, origin: str, name: str) -> bool:
        """Return whether a pattern matches the account, the folder or an ancestor, by last level or full path."""
        if not self.exclude:
            return False
        levels = name.split("/")
        paths = list(accumulate(levels, "{}/{}".format))
        candidates = [*levels, *paths, *(f"{self.owner}/{path}" for path in paths), self.owner, self.account, origin]
        patterns = [pattern.casefold().rstrip("/") for pattern in self.exclude]
        # Brackets are literal, as in [Gmail].
        return any(
            fnmatchcase(candidate.casefold(), pattern.replace("[", "[[]"))
            for candidate in candidates
            if candidate
            for pattern in patterns
        )
