"""Measures what 1,000 rules and 100,000 list entries cost, in CPU time on one core.

The rules use every kind of condition, with phrases made of the corpus's own words, so that partial matches are common.
"""

import json
import random
import tempfile
import time
from itertools import batched
from pathlib import Path

from benchmarks.mail import build_argument_parser, print_results, split_first_per_class
from mailfilter import Filter
from mailfilter.classifier.signals.table import SIGNALS
from mailfilter.message.envelope import Envelope
from mailfilter.message.parsing import MessageParser
from mailfilter.text.tokenizer import TokenizerConfig, get_tokenizer
from mailfilter.training.examples import ExampleBatch
from mailfilter.training.learn import learn_examples

RULE_COUNT, LIST_ENTRY_COUNT = 1000, 100_000
TRAINING_COUNT_PER_CLASS, MAX_MESSAGE_COUNT = 100, 6000
BATCH_SIZE = 16


def generate_config(words: list[str], rule_count: int, entry_count: int) -> str:
    rng = random.Random(0)

    def generate_phrase() -> str:
        return " ".join(rng.sample(words, 3))

    def generate_conditions(number: int) -> dict[str, object]:
        return [
            {"subject": generate_phrase()},
            {"body": [generate_phrase(), generate_phrase()]},
            {"subject": "/{}.*{} [0-9]+/".format(*rng.sample(words, 2))},
            {"body": "/{} {}.{{0,20}}{}/".format(*rng.sample(words, 3))},
            {"sender": f"rule{number}.example", "from_name": generate_phrase()},
            {"link": f"*.link{number}.example"},
            {"header": f"{rng.choice(['X-Mailer', 'List-Id', 'X-Campaign'])}: {generate_phrase()}"},
            {"recipient": f"user{number}@example.net", "attachment": f"*.e{number}"},
            {"client": f"10.{number % 256}.{number // 256}.0/24"},
            {"recipient": f"user{number}@example.net", "signal": rng.choice(SIGNALS).name},
        ][number % 10]

    entries = [f"{f'user{number}@' * (number % 2)}list{number}.example" for number in range(entry_count)]
    names = "allow_senders", "block_senders", "allow_recipients", "block_recipients"
    lines = [f"{name} = {json.dumps(entries[index::4])}" for index, name in enumerate(names)]
    for number in range(rule_count):
        table = {"name": f"rule_{number}", **generate_conditions(number), "points": 1}
        lines += ["[[rules]]", *(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in table.items())]
    return "\n".join(lines)


def main() -> None:
    training_mail, mail = split_first_per_class(
        build_argument_parser(__doc__).parse_args().corpus, TRAINING_COUNT_PER_CLASS
    )
    raws = [message.path.read_bytes() for message in training_mail]
    tokenize = get_tokenizer(TokenizerConfig()).tokenize
    texts = (MessageParser(raw).parse_content().text for raw in raws)
    words = sorted({word for text in texts for word in tokenize(text) if word.isalpha() and len(word.encode()) > 3})
    with tempfile.TemporaryDirectory() as directory:
        plain = Filter(directory)
        examples = [plain.build_example(raw, spam=mail.spam) for raw, mail in zip(raws, training_mail, strict=True)]
        with plain.begin_training() as transaction:
            learn_examples(transaction, plain.settings, [ExampleBatch(examples)], len(examples))
        Path(directory, "config.toml").write_text(generate_config(words, RULE_COUNT, LIST_ENTRY_COUNT))
        plain.warm_up()
        start = time.process_time()
        with_rules = Filter(directory)
        load_seconds = time.process_time() - start
        messages = [
            (
                message.path.read_bytes(),
                Envelope(b"s%d@example.com" % index, (b"user%d@example.net" % index,), f"192.0.{index % 250}.1"),
            )
            for index, message in enumerate(mail[:MAX_MESSAGE_COUNT])
        ]
        # RE2 builds its automata as it searches, which a running daemon has long done.
        with_rules.decide_many(messages[: len(messages) // 3])
        del messages[: len(messages) // 3]
        # The engines alternate on different batches, since the second to see a message would find it cached. Each
        # batch goes to the other engine in the second pass.
        seconds = [0.0, 0.0]
        for pass_index in range(2):
            for index, batch in enumerate(batched(messages, BATCH_SIZE, strict=False), pass_index):
                start = time.process_time()
                (plain, with_rules)[index % 2].decide_many(batch)
                seconds[index % 2] += time.process_time() - start
    plain_rate, rules_rate = (len(messages) / total for total in seconds)
    print_results(
        ("Messages/s without rules", "With rules", "Cost", "Seconds to load"),
        [(f"{plain_rate:.0f}", f"{rules_rate:.0f}", f"{1 - rules_rate / plain_rate:.0%}", f"{load_seconds:.2f}")],
        0,
    )


if __name__ == "__main__":
    main()
