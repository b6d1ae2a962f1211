"""Seeded synthetic mail: two classes that share most of their words, as real ones do."""

import random

COMMON_WORDS = """
    the a and of to in for on with you your we our this that is are will can have please
    today week new more time about from here now just all get see one first next day 我们 今天
    可以 时间 公司 联系 需要 已经 大家 问题
""".split()
HAM_WORDS = """
    meeting agenda minutes review patch release schedule budget draft lunch report server
    backup deadline notes thanks attached project design testing holiday train dinner
    library 会议 项目 周报 同事 讨论 进度 周末 吃饭 老师 论文
""".split()
SPAM_WORDS = """
    cheap watches winner prize lottery discount pills casino bonus loan unsubscribe offer
    guaranteed cash free million urgent claim luxury replica credit profit exclusive deal
    发票 优惠 代开 中奖 免费 贷款 促销 赚钱 折扣 增值税
""".split()


def make_message(body="see you", subject="note", headers=""):
    return (
        f"{headers}From: a@example.org\nTo: b@example.net\nSubject: {subject}\nMIME-Version: 1.0\n"
        f"Content-Type: text/plain; charset=utf-8\n\n{body}\n"
    ).encode()


def make_sample(number, *, spam, purity=0.4):
    """Return a deterministic message. `purity` is the fraction of words that are specific to its class."""
    rng = random.Random(f"{number} {spam}")

    def generate_words(count):
        return " ".join(
            rng.choice((SPAM_WORDS if spam else HAM_WORDS) if rng.random() < purity else COMMON_WORDS)
            for _ in range(count)
        )

    return make_message(generate_words(60), generate_words(4), f"Message-ID: <{rng.getrandbits(64):x}@example.org>\n")


def write_samples(directory, numbers, *, spam):
    directory.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        (directory / f"{number:06}.eml").write_bytes(make_sample(number, spam=spam))
    return directory


def train_on_samples(temp_directory, count=60, **env):
    """Train the test's home on `count` samples per class. The default suffices to classify held-out samples."""
    from tests.support.commands import run_mailfilter

    ham_directory = write_samples(temp_directory / "taught-ham", range(count), spam=False)
    spam_directory = write_samples(temp_directory / "taught-spam", range(count), spam=True)
    run_mailfilter("train", "--ham", ham_directory, "--spam", spam_directory, env=env)
