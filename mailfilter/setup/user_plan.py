"""Plans `init` for one user: a procmail or maildrop rule, and a cron job that trains their personal model.

Each is a block between marker lines, so the user's own lines stay as they are. Raises MailfilterError.
"""

import glob
import os
import re
import shlex
from pathlib import Path

from mailfilter.errors import MailfilterError
from mailfilter.setup.journal import StepData, replace_content
from mailfilter.setup.plan import Component, Plan, Step
from mailfilter.setup.postfix import load_postfix_config
from mailfilter.setup.programs import find_program, get_own_command, get_recipe_path, run_program
from mailfilter.setup.service import SITE_COMMAND

JOURNAL_NAME = "init.json"
RULE_FILE_NAMES = {"procmail": ".procmailrc", "maildrop": ".mailfilter"}
SITE_SCORE_SOCKET = "/run/mailfilter/score.sock"
_BLOCK_START, _BLOCK_END = "# BEGIN mailfilter init\n", "# END mailfilter init\n"
_BLOCK_PATTERN = re.compile(rf"(?ms)^{_BLOCK_START}.*?^{_BLOCK_END}")
# procmail, maildrop and cron each have their own metacharacters, and these are safe in all three.
_SAFE_PATH_PATTERN = re.compile(r"[\w @+=:,./-]+")


def build_user_plan(home: Path) -> Plan:
    plan, maildir = Plan(), Path.home() / "Maildir"
    # Members of the score group use the site's model, which the site trains.
    uses_site_daemon = os.access(SITE_SCORE_SOCKET, os.W_OK) and SITE_COMMAND.exists()
    command, home_option = _escape_path(get_own_command()), f"--home {_escape_path(home)}"
    if agent := _choose_agent():
        _add_rule_step(plan, agent, "" if uses_site_daemon else f"{command} filter {home_option}", maildir.is_dir())
    else:
        plan.notes.append("Neither procmail nor maildrop is installed. `mailfilter sort` filters without them.")
    if not maildir.is_dir():
        plan.notes.append(f"{maildir} does not exist, so spam is only tagged, and no cron job trains on your mail.")
    elif not uses_site_daemon:
        _add_cron_step(plan, f"17 3 * * * {command} train {home_option} --mailbox {_escape_path(maildir)} >/dev/null\n")
    return plan


def read_rules(agent: str) -> str:
    path = Path.home() / RULE_FILE_NAMES[agent]
    return os.fsdecode(path.read_bytes()) if path.is_file() else ""


def read_crontab() -> str:
    result = run_program("crontab", "-l", check=False)
    if result.returncode and not re.search("no crontab|No such file", result.stderr):
        raise MailfilterError(f"cannot read your crontab: {result.stderr.strip()}")
    return result.stdout


def contains_command(text: str, subcommand_pattern: str) -> bool:
    """Return whether `text` runs a matching subcommand of mailfilter, outside its comments."""
    return bool(re.search(rf"(?m)^[^#\n]*mailfilter['\"]? +(?:{subcommand_pattern})\b", text))


def is_agent_bypassed(agent: str) -> bool:
    """Return whether Postfix delivers this user's mail, and nothing refers to `agent`."""
    config = load_postfix_config()
    return config is not None and agent not in config.get_delivery_methods() + _read_forwarding_files()


def _choose_agent() -> str | None:
    """Prefer the agent that receives the user's mail, and then one that has rules."""
    agents = [agent for agent in RULE_FILE_NAMES if find_program(agent)]
    return min(agents, key=lambda agent: (is_agent_bypassed(agent), not read_rules(agent)), default=None)


def _read_forwarding_files() -> str:
    paths = (
        Path.home() / name for name in (".forward", ".fetchmailrc", ".getmail/getmailrc", ".config/getmail/getmailrc")
    )
    return "".join(os.fsdecode(path.read_bytes()) for path in paths if path.is_file())


def _add_rule_step(plan: Plan, agent: str, personal_command: str, has_maildir: bool) -> None:
    path, rules = (Path.home() / RULE_FILE_NAMES[agent]).resolve(), read_rules(agent)
    # The recipe's paragraphs are its introduction, the rule that tags, and the rule that files spam.
    _, tagging_rule, filing_rule = get_recipe_path(f"{agent}rc").read_text().split("\n\n")
    if personal_command:
        site_command = f"{SITE_COMMAND} filter --socket {SITE_SCORE_SOCKET}"
        tagging_rule = re.sub(r"(?m)^#.* sg .*\n|sg mailfilter-score '|'(?=\"$)", "", tagging_rule)
        tagging_rule = tagging_rule.replace(site_command, personal_command)
    block = f"{tagging_rule}\n" + f"\n{filing_rule}" * has_maildir
    if is_agent_bypassed(agent):
        plan.notes.append(f"Postfix does not deliver through {agent}. Run it from ~/.forward or from fetchmail.")
    if _needs_block(plan, rules, block, "filter"):
        description = f"Add a rule that {'files spam into Junk' if has_maildir else 'tags spam'} to the top of {path}"
        data = {"path": str(path)}
        plan.steps.append(
            Step(DELIVERY_RULE, description, lambda: _write_rule(path, block), [glob.escape(str(path))], data)
        )


def _add_cron_step(plan: Plan, line: str) -> None:
    if not find_program("crontab"):
        plan.notes.append(f"cron is not installed. Schedule this yourself: {line.strip()}")
    elif _needs_block(plan, read_crontab(), line, "train|sort"):
        plan.steps.append(Step(CRONTAB, f"Add to your crontab: {line.strip()}", lambda: _write_cron_job(line), [], {}))


def _needs_block(plan: Plan, text: str, block: str, subcommand_pattern: str) -> bool:
    """Return False if `text` has a block already, which the user may have edited, or the user's own equivalent."""
    existing = _BLOCK_PATTERN.search(text)
    if existing and existing[0] != _BLOCK_START + block + _BLOCK_END:
        plan.notes.append("A `mailfilter init` block differs from the default, and is kept. `init --undo` removes it.")
    return not existing and not contains_command(text, subcommand_pattern)


def _replace_block(text: str, block: str) -> str:
    """Replace the block in `text`, or prepend it, since an earlier rule could deliver first. "" removes it."""
    marked_block = block and _BLOCK_START + block + _BLOCK_END
    new_text, count = _BLOCK_PATTERN.subn(lambda _: marked_block, text)
    return new_text if count else marked_block + text


def _write_rule(path: Path, block: str) -> None:
    if block or path.exists():
        rules = os.fsdecode(path.read_bytes()) if path.exists() else ""
        replace_content(path, os.fsencode(_replace_block(rules, block)))


def _write_cron_job(line: str) -> None:
    crontab = read_crontab()
    if (new_crontab := _replace_block(crontab, line)) != crontab:
        run_program("crontab", "-" if new_crontab else "-r", stdin=new_crontab)


def _remove_rule(data: StepData) -> None:
    _write_rule(Path(data["path"]), "")


def _escape_path(path: Path) -> str:
    if not _SAFE_PATH_PATTERN.fullmatch(str(path)):
        raise MailfilterError(f"{path} has a character that is special to cron or to delivery agents; use another path")
    return shlex.quote(str(path))


DELIVERY_RULE = Component("delivery rule", revert=_remove_rule)
CRONTAB = Component("crontab", revert=lambda _: _write_cron_job(""))
