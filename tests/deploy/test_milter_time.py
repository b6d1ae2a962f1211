"""The milters that the latency benchmark measures must actually classify the mail."""

from benchmarks.mail import LabeledMessage
from benchmarks.milter_time import measure_added_latency
from tests.support.commands import require_program, require_root
from tests.support.mail import make_sample


def test_both_milters_classify_benchmark_messages(tmp_path):
    require_root()
    for name in ("postfix", "rspamd", "redis-server"):
        require_program(name)
    messages = [LabeledMessage(tmp_path / f"{number}.eml", number % 2 == 1) for number in range(240)]
    for number, message in enumerate(messages):
        message.path.write_bytes(make_sample(number, spam=message.spam))
    results = measure_added_latency(messages)
    assert results["no milter"].flagged_count == results["no milter"].mean == 0
    assert 0 < results["mailfilter"].flagged_count <= 60 and 0 < results["rspamd"].flagged_count <= 60
