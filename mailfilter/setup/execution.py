"""Applies a plan and undoes it, through the journal.

If a step fails, the whole run is rolled back and the error is raised. If undoing a step fails, the earlier steps stay
applied and in the journal, so the daemon is never stopped while the mail server still depends on it.
"""

import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from mailfilter.errors import MailfilterError
from mailfilter.setup import config_file, dovecot, postfix, service, user_plan
from mailfilter.setup.journal import Journal, JournalEntry, restore_state, take_snapshot
from mailfilter.setup.plan import Step

_COMPONENTS = {
    component.name: component
    for component in (
        service.UNITS,
        service.DAEMON,
        service.GROUP_MEMBER,
        config_file.SETTINGS,
        postfix.POSTFIX,
        dovecot.DOVECOT,
        user_plan.DELIVERY_RULE,
        user_plan.CRONTAB,
    )
}


def apply_steps(steps: Sequence[Step], journal: Journal, report: Callable[[str], None]) -> None:
    with journal.lock():
        initial_count = len(journal.entries)
        try:
            for step in steps:
                _apply_step(step, journal, report)
        except (MailfilterError, OSError, KeyboardInterrupt) as error:
            report(f"Rolling back: {str(error) or 'interrupted'}")
            if len(journal.entries) > initial_count:
                failed_entry = journal.entries[-1]
                _restore_files(failed_entry, report)
                with suppress(MailfilterError):  # the configuration may have been invalid before this run
                    _COMPONENTS[failed_entry.component].activate(failed_entry.data)
                journal.entries.pop()
                journal.save()
            _rollback_entries(journal, initial_count, report)
            raise


def rollback_steps(journal: Journal, report: Callable[[str], None]) -> None:
    with journal.lock():
        _rollback_entries(journal, 0, report)


def _apply_step(step: Step, journal: Journal, report: Callable[[str], None]) -> None:
    before = take_snapshot(step.patterns)
    entry = JournalEntry(step.component.name, step.description, step.data, step.patterns, before, None)
    journal.entries.append(entry)
    journal.save()
    try:
        warnings = step.apply() or ""
    finally:
        journal.entries[-1] = entry._replace(after=take_snapshot(step.patterns))
    journal.save()
    step.component.activate(step.data)
    report(f"Done: {step.description}")
    for line in warnings.splitlines():
        report(f"  {line}")


def _rollback_entries(journal: Journal, remaining_count: int, report: Callable[[str], None]) -> None:
    while len(journal.entries) > remaining_count:
        entry = journal.entries[-1]
        _restore_files(entry, report)
        _COMPONENTS[entry.component].activate(entry.data)
        journal.entries.pop()
        journal.save()
        report(f"Undone: {entry.description}")


def _restore_files(entry: JournalEntry, report: Callable[[str], None]) -> None:
    """Restore the files of `entry` exactly, except that later edits are kept, in place or in a copy."""
    revert, current = _COMPONENTS[entry.component].revert, take_snapshot(entry.patterns)
    after = current if entry.after is None else entry.after
    changed_paths = {
        path
        for path in entry.before.keys() | after.keys()
        if entry.before.get(path) not in (after.get(path), current.get(path))
    }
    edited_paths = {path for path in changed_paths if entry.after is None or current.get(path) != after.get(path)}
    if revert and (edited_paths or not entry.patterns):
        revert(entry.data)
        changed_paths -= edited_paths
    for path in sorted(changed_paths, reverse=True):  # a directory comes after its files
        if path in edited_paths and path in current and stat.S_ISREG(current[path].mode):
            restore_state(Path(f"{path}.edited"), current[path])
            report(f"{path} was edited since, so it is saved as {path}.edited")
        restore_state(Path(path), entry.before.get(path))
