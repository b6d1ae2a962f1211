"""Reads Dovecot's configuration, and plans the recipes in deploy/dovecot. Raises MailfilterError."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

from mailfilter.errors import MailfilterError
from mailfilter.setup.journal import StepData
from mailfilter.setup.plan import Component, Plan, Step
from mailfilter.setup.programs import find_program, get_recipe_path, run_program, run_recipe

RECIPE_PURPOSES = {"junk": "file spam into Junk", "filter": "tag mail at delivery", "teach": "train on moves"}
_RECIPE_DIRECTORY = "/etc/dovecot/conf.d"


def is_dovecot_installed() -> bool:
    return bool(find_program("doveconf") and find_program("dovecot"))


def is_dovecot_running() -> bool:
    """Requires root."""
    return not run_program("doveadm", "service", "status", check=False).returncode


def read_setting(name: str) -> str:
    """Return the value of the setting `name`, or "" if this version of Dovecot has no such setting."""
    return run_program("doveconf", "-h", name, check=False).stdout.strip()


def list_active_recipes() -> list[str]:
    """Return the recipes whose Sieve scripts Dovecot's configuration refers to. Raise if it is invalid."""
    config = run_program("doveconf", "-n").stdout
    return [recipe for recipe in RECIPE_PURPOSES if f"/mailfilter/sieve/{recipe}" in config]


def list_mailbox_patterns() -> list[str]:
    """Return the glob of all users' Maildirs, if the configuration gives their path without a userdb lookup."""
    driver, _, path = read_setting("mail_location").partition(":")
    if not driver:  # Dovecot 2.4
        driver, path = read_setting("mail_driver"), read_setting("mail_path")
    path = re.sub(r"^(~|%h|%\{home\})", lambda _: read_setting("mail_home"), path.partition(":")[0])
    pattern = re.sub(r"%\{[^}]*\}|%[\d.A-Z-]*[a-z]", "*", path).rstrip("/")
    return [pattern] if driver == "maildir" and re.fullmatch(r"/[\w./*@-]*\*[\w./*@-]*", pattern) else []


def add_recipe_step(plan: Plan, candidates: Sequence[str]) -> list[str]:
    """Add the step that installs those of `candidates` that are missing and fit the site, and return them."""
    series = ".".join(run_program("dovecot", "--version").stdout.split(".")[:2])
    outdated_recipes = [recipe for recipe in RECIPE_PURPOSES if _is_for_other_series(recipe, series)]
    # Dovecot cannot parse its configuration until the recipes for another series are replaced.
    recipes = outdated_recipes
    if not outdated_recipes:
        active_recipes = list_active_recipes()
        for recipe in (recipe for recipe in candidates if recipe not in active_recipes):
            if conflict := _find_conflict(recipe, series):
                plan.notes.append(f"Dovecot will not {RECIPE_PURPOSES[recipe]}: {conflict}. See docs/dovecot.md.")
            else:
                recipes.append(recipe)
    if recipes:
        description = f"Configure Dovecot, in /etc/dovecot, to: {', '.join(RECIPE_PURPOSES[name] for name in recipes)}"
        patterns = [f"{_RECIPE_DIRECTORY}/*-mailfilter-*.conf", "/etc/dovecot/mailfilter/**"]
        plan.steps.append(Step(DOVECOT, description, lambda: _install_recipes(recipes), patterns, {}))
    return recipes


def _list_recipe_files(recipe: str) -> list[Path]:
    return list(map(Path, glob.glob(f"{_RECIPE_DIRECTORY}/*-mailfilter-{recipe}.conf")))


def _is_for_other_series(recipe: str, series: str) -> bool:
    matches = (re.match(rb"# Dovecot ([\d.]+):", path.read_bytes()) for path in _list_recipe_files(recipe))
    return any(match and match[1].decode() != series for match in matches)


def _find_conflict(recipe: str, series: str) -> str:
    """Return the reason why `recipe` would not work or would break the site's own settings, or ""."""
    if not find_program("sievec"):
        return "Pigeonhole (Debian's dovecot-sieve) is not installed"
    if _list_recipe_files(recipe):
        return f"the recipe in {_RECIPE_DIRECTORY} is installed, but overridden or not included"
    try:
        run_recipe("dovecot/install.sh", recipe, CHECK_ONLY="1")
    except MailfilterError as error:
        return str(error).removeprefix("install.sh: ")
    config_path = Path("/etc/dovecot/dovecot.conf")
    if not (config_path.exists() and re.search(rb"(?m)^\s*!include.*conf\.d/\*", config_path.read_bytes())):
        return f"{config_path} does not include {_RECIPE_DIRECTORY}"
    config = run_program("doveconf", "-n").stdout
    namespace = re.search(r"(?ms)^namespace inbox \{$(.*?)^\}", config)
    if not namespace or "inbox = yes" not in namespace[1] or re.search(r"prefix = \S", namespace[1]):
        return "the recipe needs a namespace named inbox, without a prefix"
    if series == "2.3":  # its lists cannot be extended, so a recipe replaces them
        recipe_text = get_recipe_path(f"dovecot/2.3/{recipe}.conf").read_text()
        for name, value in re.findall(r"(sieve_plugins|sieve_global_extensions) = (.*)", recipe_text):
            if lost_items := set(read_setting(f"plugin/{name}").split()) - set(value.split()):
                return f"the recipe would remove {' '.join(sorted(lost_items))} from {name}"
    return ""


def _install_recipes(recipes: Sequence[str]) -> str:
    return run_recipe("dovecot/install.sh", *recipes).stderr


def _check_and_reload(_: StepData) -> None:
    run_program("doveconf", "-n")
    if is_dovecot_running():
        run_program("doveadm", "reload")


DOVECOT = Component("dovecot", _check_and_reload)
