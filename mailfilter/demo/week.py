"""Fills a trained home with a synthetic week of mail for the web pages. Fails with MailfilterError.

The verdicts come from the filter. Only the arrival times and recipients are generated.
"""

import random
import time
from pathlib import Path

from mailfilter.config.settings import Settings
from mailfilter.delivery.records import add_to_quarantine, build_history_entry
from mailfilter.demo.sample import (
    DOMAIN,
    RECIPIENT,
    build_phishing_pair,
    build_spam_with_executable,
    load_held_out_mail,
    load_training_mail,
)
from mailfilter.engine import Filter
from mailfilter.message.envelope import Envelope
from mailfilter.store.history import History
from mailfilter.store.quarantine.queries import Quarantine

_RECIPIENTS = (RECIPIENT, f"sales@{DOMAIN}", f"support@{DOMAIN}", f"office@shop.{DOMAIN}")
_MESSAGE_COUNT = 1500
_WEEK_SECONDS = 7 * 86400
# The fraction of the messages sampled for a Saturday or a Sunday that is kept.
_WEEKEND_TRAFFIC_RATIO = 0.4


def populate_sample_week(home: Path) -> None:
    """Write the history, quarantine the newest spam, and mislabel two spam messages as ham for the review page."""
    settings = Settings(home, local_domains=(DOMAIN,), spam_action="quarantine")
    engine, rng, now = Filter(settings=settings), random.Random(0), time.time()
    training_mail, newest_mail = (
        load_training_mail(),
        [*load_held_out_mail(), *build_phishing_pair(), build_spam_with_executable()],
    )
    timestamps = sorted(now - rng.uniform(0, _WEEK_SECONDS) for _ in range(_MESSAGE_COUNT))
    timestamps = [
        timestamp
        for timestamp in timestamps
        if time.localtime(timestamp).tm_wday < 5 or rng.random() < _WEEKEND_TRAFFIC_RATIO
    ]
    older_mail = rng.choices(training_mail, [1 if sample.spam else 2 for sample in training_mail], k=len(timestamps))
    arrivals = [
        (timestamp, sample, rng.choice(_RECIPIENTS)) for timestamp, sample in zip(timestamps, older_mail, strict=True)
    ]
    arrivals += [(now, sample, RECIPIENT) for sample in rng.sample(newest_mail, len(newest_mail))]

    mail = [(sample.raw, Envelope(sample.sender.encode(), (recipient.encode(),))) for _, sample, recipient in arrivals]
    entries = []
    for (timestamp, *_), (raw, envelope), decision in zip(arrivals, mail, engine.decide_many(mail), strict=True):
        quarantine_id = ""
        if decision.action == "quarantine":
            if timestamp == now:
                quarantine_id = add_to_quarantine(Quarantine(settings), raw, envelope, decision)
            else:  # simulates a site that enabled the quarantine only now
                decision = decision._replace(action="tag")
        entry = build_history_entry(
            raw, envelope, decision, settings, reply="250 2.0.0 Ok", quarantine_id=quarantine_id
        )
        entries.append(entry._replace(time=timestamp))
    History(settings).add(entries)

    for sample in [sample for sample in training_mail if sample.spam][::40]:
        engine.submit(sample.raw.replace(b"Message-ID: <", b"Message-ID: <again."), spam=False, person=RECIPIENT)
    engine.sync()
