import pytest

from mailfilter.config.loading import load_settings
from mailfilter.sources.discovery import read_account_batches, read_batches
from tests.sources.folders import create_maildir, make_mbox, make_note, write_tree

MAIL = [make_note(f"{number:04}", body="word " * 400) for number in range(1100)]
FILES = {f"{number:04}": raw for number, raw in enumerate(MAIL)}


@pytest.mark.parametrize("read_source", [read_batches, read_account_batches])
@pytest.mark.parametrize(
    "files",
    [FILES, {"box": make_mbox(*MAIL)}, {"a": make_mbox(*MAIL[:550]), "b/c": make_mbox(*MAIL[550:])}, "maildir"],
    ids=["files", "mbox", "tree", "maildir"],
)
def test_progress_is_proportional_to_listed_messages(tmp_path, read_source, files):
    root = tmp_path / "mail"
    write_tree(create_maildir(root) / "cur", FILES) if files == "maildir" else write_tree(root, files)
    entry_count = 0
    for batch in read_source(str(root), load_settings()):
        entry_count += len(batch.entries)
        assert batch.progress == pytest.approx(entry_count / len(MAIL), abs=0.06)
    assert entry_count == len(MAIL)
