"""Build hook: indexes the popularity lists of `pymispwarninglists` into the package, so no process has to at run time.

Fails if a list is missing from that package.
"""

import json
import sys
from importlib.resources import files
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

POPULARITY_LISTS = ("tranco", "google-chrome-crux-1million")
# These domains are popular because anyone can use them, which says nothing about any one user.
SHARED_DOMAIN_LISTS = ("disposable-email", "dynamic-dns", "link-in-bio", "url-shortener")


def read_lists(names: tuple[str, ...]) -> list[str]:
    directory = files("pymispwarninglists") / "data" / "misp-warninglists" / "lists"
    return [
        entry.removeprefix(".")
        for name in names
        for entry in json.loads((directory / name / "list.json").read_bytes())["list"]
    ]


class PopularDomainsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        from importlib.metadata import version as get_version

        sys.path.insert(0, self.root)
        from mailfilter.store import popular_domains

        path = popular_domains.PACKAGED_INDEX_PATH
        source_id = f"{get_version('pymispwarninglists')} {POPULARITY_LISTS} {SHARED_DOMAIN_LISTS}"
        if not popular_domains.is_index_current(path, source_id):
            popular_domains.write_index(path, read_lists(POPULARITY_LISTS), source_id, read_lists(SHARED_DOMAIN_LISTS))
        path.chmod(0o644)
        build_data["artifacts"].append(f"/{path.relative_to(self.root)}")
