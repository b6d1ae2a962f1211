import re
import signal
import subprocess

from mailfilter.demo.sample import load_held_out_mail, load_training_mail
from mailfilter.message.parsing import MessageParser
from tests.support.commands import MAILFILTER, find_free_port, run_mailfilter, wait_until


def test_sample_covers_both_classes_and_languages_without_duplicates():
    training_mail, held_out_mail = load_training_mail(), load_held_out_mail()
    for spam in (False, True):
        for is_english in (False, True):
            assert sum((sample.spam, sample.subject.isascii()) == (spam, is_english) for sample in training_mail) >= 25
            assert any((sample.spam, sample.subject.isascii()) == (spam, is_english) for sample in held_out_mail)
    assert len({MessageParser(sample.raw).parse_content().text for sample in training_mail + held_out_mail}) == len(
        training_mail + held_out_mail
    )
    assert load_training_mail() == training_mail


def test_demo_classifies_held_out_mail_and_cleans_up(home, tmp_path):
    caller_variables = {
        "MAILFILTER_THRESHOLD": 900,
        "MAILFILTER_DATABASE": f"postgresql://127.0.0.1:{find_free_port()}/none",
    }
    output = run_mailfilter("demo", env=caller_variables | {"TMPDIR": tmp_path}).stdout.decode()
    delivered, quarantined = output.split("Delivered to the inbox: 7")[1].split("Quarantined: 7")
    for sample in load_held_out_mail():
        row_pattern = rf"{'spam' if sample.spam else '(ham|unsure)'} +{re.escape(sample.subject)} +\w+, \w+"
        assert re.search(row_pattern, quarantined if sample.spam else delivered), output
    assert "from example.org" in delivered
    assert re.search(r"lookalike_sender +The sender's domain is made to look like yours", quarantined)
    assert "X-Spam-Status: No, score=" in output
    assert "14 of 14 were classified correctly" in output
    assert list(tmp_path.iterdir()) == []


def test_terminated_demo_cleans_up(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with subprocess.Popen([MAILFILTER, "demo"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as demo:
        wait_until(lambda: list(tmp_path.glob("*/home/daemon.lock")))
        demo.terminate()
        assert demo.stderr.read() == b"mailfilter: interrupted\n"
    assert demo.returncode == 128 + signal.SIGINT
    assert list(tmp_path.iterdir()) == []
