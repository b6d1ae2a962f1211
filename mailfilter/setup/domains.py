"""Lists the domains that the mail server accepts mail for, with the recipes' domains.sh. Raises MailfilterError."""

import tomllib
from collections.abc import Sequence

from mailfilter.setup.programs import find_program, run_recipe


def find_exim() -> str | None:
    return find_program("exim4") or find_program("exim")


def list_server_domains(server: str, known_domains: Sequence[str]) -> list[str]:
    """Return `known_domains` and those of `server`, which is `postfix` or `exim`.

    Tables that cannot be listed, such as SQL, are an error unless there are `known_domains`.
    """
    return list(
        tomllib.loads(run_recipe(f"{server}/domains.sh", *known_domains, LIST_ONLY="1").stdout)["local_domains"]
    )
