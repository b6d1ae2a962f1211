"""Times `sort` for ten new messages in an inbox of 100,000, beside an inbox of 1,000.

    python -m benchmarks.sort DIRECTORY [--messages N]

Each inbox is filled with read mail from DIRECTORY's ham, over and over, and Junk with some of its spam. After a first
run, five spam and five ham arrive before each of three more, whose median is shown. IMAP is a real Dovecot on
loopback, whose log says how many bodies it gave: the new ten, and the last run's spam, which is new to Junk. The
Maildir is then sorted directly, from the same home. CPU time is mailfilter's alone. It needs root and the `test`
group.
"""

import os
import re
import resource
import statistics
import time
from itertools import count, cycle, islice

from benchmarks.mail import build_argument_parser, print_results
from benchmarks.peers import Mailfilter
from tests.support.commands import wait_until
from tests.support.dovecot import PASSWORD, Dovecot

SMALL_INBOX_COUNT = 1000
JUNK_COUNT = 300
MAX_MESSAGE_SIZE = 4000
_message_counter = count()


def deliver_messages(folder, raws, flags=None):
    """Write `raws` to the Maildir with unique Message-IDs, as new mail if `flags` is None."""
    for part in ("cur", "new", "tmp"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for raw in raws:
        number = next(_message_counter)
        name = f"new/{number:09}.host" if flags is None else f"cur/{number:09}.host:2,{flags}"
        (folder / name).write_bytes(b"Message-ID: <%d@example.org>\n%b" % (number, raw))


def measure_command(ours, *arguments):
    """Return the wall and CPU seconds of a command."""

    def read_clocks():
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), used.ru_utime + used.ru_stime

    before = read_clocks()
    ours.run(*arguments)
    return [after - earlier for after, earlier in zip(read_clocks(), before, strict=True)]


def get_fetched_body_count(server, user, runs):
    """Wait until `runs` sessions are logged, and return the number of bodies that the last one fetched."""

    def read_counts():
        return re.findall(rf"imap\({user}\).*body_count=(\d+)", server.read_log())

    wait_until(lambda: len(read_counts()) >= runs)
    return read_counts()[-1]


def measure_sort(server, ham, spam, size):
    """Yield a result row for IMAP and one for a Maildir, without the ratio column."""
    user = f"user{size}"
    home = server.add_user(user)
    deliver_messages(home / "Maildir", islice(cycle(ham), size), "S")
    deliver_messages(home / "Maildir/.Junk", islice(cycle(spam), JUNK_COUNT), "")
    server.set_mail_owner(home)
    with Mailfilter() as ours:
        (password := ours.temp_directory / "password").write_text(PASSWORD)
        login = "--imap-password-file", password, "--imap-ca-file", server.certificate
        for kind, account in (("IMAP", server.get_url(user)), ("Maildir", home / "Maildir")):
            first, _ = measure_command(ours, "sort", account, *login)
            later = []
            for turn in range(3):
                deliver_messages(home / "Maildir", ham[-1 - turn :: -3][:5] + spam[-1 - turn :: -3][:5])
                later.append(measure_command(ours, "sort", account, *login))
            wall, cpu = map(statistics.median, zip(*later, strict=True))
            yield kind, size, first, wall, cpu, get_fetched_body_count(server, user, 4) if kind == "IMAP" else ""


def main():
    parser = build_argument_parser(__doc__)
    parser.add_argument("--messages", type=int, default=100_000, help="the size of the large inbox")
    args = parser.parse_args()
    ham, spam = (
        [
            re.sub(rb"\AFrom .*\n", b"", mail.path.read_bytes()[:MAX_MESSAGE_SIZE])
            for mail in args.corpus
            if mail.spam == is_spam
        ]
        for is_spam in (False, True)
    )
    os.umask(0o022)  # Dovecot reads what root delivers
    with Dovecot() as server:
        results = [row for size in (SMALL_INBOX_COUNT, args.messages) for row in measure_sort(server, ham, spam, size)]
    small = {kind: wall for kind, size, _, wall, _, _ in results if size == SMALL_INBOX_COUNT}
    rows = [
        (kind, f"{size:,}", f"{first:.1f}", f"{wall:.2f}", f"{cpu:.2f}", f"{wall / small[kind]:.1f}x", bodies)
        for kind, size, first, wall, cpu, bodies in sorted(results)
    ]
    print_results(("Account", "Inbox", "First run, s", "Ten new, s", "CPU, s", "Beside 1,000", "Bodies fetched"), rows)


if __name__ == "__main__":
    main()
