"""Runs commands with the home and database of a simulated host, and parses their output."""

import json

from tests.support.commands import run_mailfilter
from tests.support.mail import write_samples


class Host:
    def __init__(self, home, database=""):
        self.home = home
        self.env = {"MAILFILTER_HOME": home, "MAILFILTER_DATABASE": database}

    def run(self, *arguments, **options):
        return run_mailfilter(*arguments, env=self.env, **options)

    def run_json(self, *arguments):
        return [json.loads(line) for line in self.run(*arguments, "--json").stdout.splitlines()]

    def get_class_counts(self):
        [status] = self.run_json("status")
        return status["ham"], status["spam"]

    def list_quarantined(self, *filters):
        return self.run_json("quarantine", "list", *filters)

    def score_held_out_samples(self, temp_directory):
        """Return the scores, by source path, of samples that no test trains on."""
        directories = [
            write_samples(temp_directory / f"held-out-{spam}", range(900, 910), spam=spam) for spam in (False, True)
        ]
        return {line["source"]: line["score"] for line in self.run_json("classify", *directories)}
