"""Sends numbered mail through a real Postfix while workers, the daemon and the next hop are killed at random.

    python -m benchmarks.fault_run [--messages 20000] [--setup milter before-queue after-queue]

The next hop is a second Postfix. Like mail servers, the senders retry until they get a 2xx or
a 5xx. Every kill is SIGKILL. Exits 1 if any message is lost, bounced, altered or unfiltered. Duplicates are only
counted: SMTP cannot avoid one when a server dies between storing a message and replying. Needs root and the `test`
group.
"""

import argparse
import contextlib
import os
import random
import re
import signal
import smtplib
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from mailfilter.config.loading import load_settings
from mailfilter.store.quarantine.queries import Quarantine
from tests.support.commands import wait_until
from tests.support.daemon import GTUBE, Daemon, to_crlf
from tests.support.mail import make_sample, train_on_samples
from tests.support.next_hop import NextHop
from tests.support.postfix import SETUPS, Postfix
from tests.support.recipes import Recipes

SENDER_COUNT = 8
TIMEOUT = 300
KILL_TARGETS = ("worker", "worker", "daemon", "next hop")
# Half of the spam also has an allowlisted recipient, who needs a separate copy.
RECIPIENT, ALLOWED_RECIPIENT = "b@example.net", "abuse@example.net"
_NUMBER_FIELD_PATTERN = re.compile(rb"^X-Number: (\d+)\r$", re.M)
_ADDED_FIELDS_PATTERN = re.compile(rb"(?:(?:Received|X-Spam-(?:Flag|Level|Status)|X-Mailfilter):.*\n(?:[ \t].*\n)*)*")


class FaultRunResult(NamedTuple):
    sent: int
    delivered: int
    quarantined: int
    lost: int
    bounced: int
    altered: int
    unfiltered: int
    duplicates: int
    kills: Counter

    @property
    def is_successful(self):
        return not (self.lost or self.bounced or self.altered or self.unfiltered)


def make_numbered_message(number):
    """A third is spam, one in ten is for the quarantine, and one in fifty is large."""
    suffix = f".\n..{number} \n{GTUBE if number % 10 == 0 else ''}\n" + "a longer message\n" * 20_000 * (
        number % 50 == 1
    )
    return to_crlf(b"X-Number: %d\n" % number + make_sample(number, spam=number % 3 == 0) + suffix.encode())


def list_recipients(number):
    return [RECIPIENT, ALLOWED_RECIPIENT] if number % 6 == 3 else [RECIPIENT]


def run_with_faults(setup, messages, kill_every=100, seed=0):
    """Send `messages` messages, and kill a process after every `kill_every` of them on average."""
    recipes = Recipes()
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()), "home")
        train_on_samples(home.parent, MAILFILTER_HOME=home)
        sink = stack.enter_context(NextHop())
        next_hop = stack.enter_context(Postfix(sink.port).apply_recipes(recipes.read_recipe("postfix/listener.sh")))
        config = recipes.build_config(f"postfix/{setup}.sh") + 'spam_action = "quarantine"\naction_threshold = 1000\n'
        (home / "config.toml").write_text(f'{config}allow_recipients = ["{ALLOWED_RECIPIENT}"]\n')
        daemon = stack.enter_context(Daemon("--home", home, protocols="", workers=2))

        # The first Postfix's reinjection listener is unused, so it gets another port.
        hop_port, recipes.ports["relay"] = recipes.ports["relay"], Recipes().ports["relay"]
        postfix = Postfix(hop_port)
        postfix.configure("-e", "notify_classes =")
        stack.enter_context(postfix.apply_setup(recipes, setup))

        with ThreadPoolExecutor(SENDER_COUNT) as senders:
            try:
                sending = [senders.submit(_send_with_retries, postfix, number) for number in range(messages)]

                def is_in_transit():
                    return not sending[-1].done() or postfix.has_queued_mail() or next_hop.has_queued_mail()

                kills = _kill_at_random(daemon, next_hop, sink, is_in_transit, kill_every, random.Random(seed))
                refused = sum(item.result() >= 500 for item in sending)
            finally:
                senders.shutdown(cancel_futures=True)
        wait_until(lambda: not (postfix.has_queued_mail() or next_hop.has_queued_mail()), TIMEOUT)
        bounced = refused + sum(item.read_log().count("status=bounced") for item in (postfix, next_hop))
        quarantine = Quarantine(load_settings(home, environ={}))
        quarantined = [quarantine.read(entry.id)[1] for entry in quarantine.iter_messages()]
        delivered = [item.raw for item in sink.messages if RECIPIENT in item.recipients]
        result = check_deliveries(messages, delivered, quarantined, bounced, kills)
        return result._replace(lost=result.lost + _count_lost_separate_copies(messages, sink.messages))


def _count_lost_separate_copies(message_count, received_messages):
    separate_copies = (item.raw for item in received_messages if ALLOWED_RECIPIENT in item.recipients)
    delivered_numbers = {int(_NUMBER_FIELD_PATTERN.search(raw)[1]) for raw in separate_copies}
    expected_numbers = {number for number in range(message_count) if ALLOWED_RECIPIENT in list_recipients(number)}
    return len(expected_numbers - delivered_numbers)


def check_deliveries(messages, delivered, quarantined, bounced, kills):
    copies, altered = Counter(), 0
    for raw in delivered + quarantined:
        match = _NUMBER_FIELD_PATTERN.search(raw)
        number = int(match[1]) if match else -1
        copies[number] += 1
        altered += raw[_ADDED_FIELDS_PATTERN.match(raw).end() :] != make_numbered_message(number)
    unfiltered = sum(not re.search(rb"^X-Mailfilter: \w+; reason=(?!error|untrained)", raw, re.M) for raw in delivered)
    lost = sum(number not in copies for number in range(messages))
    duplicates = copies.total() - len(copies)
    return FaultRunResult(
        messages, len(delivered), len(quarantined), lost, bounced, altered, unfiltered, duplicates, kills
    )


def _send_with_retries(postfix, number):
    deadline = time.monotonic() + TIMEOUT
    while time.monotonic() < deadline:
        with contextlib.suppress(smtplib.SMTPException, OSError):
            code = postfix.send(make_numbered_message(number), recipients=list_recipients(number))
            # If its proxy failed for the first recipient only, Postfix refuses the message with a stale 354 reply.
            if code // 100 in (2, 5):
                return code
        time.sleep(0.2)
    raise TimeoutError(f"message {number} was not taken in {TIMEOUT} s")


def _kill_at_random(daemon, next_hop, sink, is_in_transit, kill_every, rng):
    """Schedule kills by the number of delivered messages, so that each occurs while mail is in transit."""
    kills, victims = Counter(), []
    while True:
        due = len(sink.messages) + rng.randint(1, 2 * kill_every)
        wait_until(lambda due=due: len(sink.messages) >= due or not is_in_transit(), TIMEOUT)
        if not is_in_transit():
            return kills
        victims = victims or rng.sample(KILL_TARGETS, len(KILL_TARGETS))
        kills[victim := victims.pop()] += 1
        if victim == "worker":
            os.kill(rng.choice(wait_until(daemon.list_worker_pids)), signal.SIGKILL)
        else:
            server = daemon if victim == "daemon" else next_hop
            server.kill()
            time.sleep(rng.uniform(0, 0.5))
            server.start()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--messages", type=int, default=20_000, help="for each set-up")
    parser.add_argument("--setup", nargs="+", choices=SETUPS, default=SETUPS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("MAILFILTER_")]:
        del os.environ[name]  # the caller's database and relay must not be used
    is_successful = True
    for setup in args.setup:
        began = time.monotonic()
        outcome = run_with_faults(setup, args.messages, seed=args.seed)
        counts = ", ".join(f"{count} {name}" for name, count in outcome._asdict().items() if name != "kills")
        kills = ", ".join(f"{victim} {count}" for victim, count in sorted(outcome.kills.items()))
        print(f"{setup}: {counts}; kills: {kills}; {time.monotonic() - began:.0f} s", flush=True)
        is_successful &= outcome.is_successful
    return 0 if is_successful else 1


if __name__ == "__main__":
    sys.exit(main())
