"""Indexes and evaluates the rules' conditions on a message's content. Imported only if a rule has one.

Building the index raises ValueError for an invalid condition. Matching never raises on parsed mail.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING
from urllib.parse import unquote

from mailfilter.classifier.features import TEXT_FIELD_SEPARATOR, join_text_fields
from mailfilter.classifier.signals.links import list_link_hosts
from mailfilter.classifier.signals.sender import split_mailbox
from mailfilter.config.input_method import normalize_typed_address
from mailfilter.config.rules import split_header_condition
from mailfilter.message.body.condensing import normalize_whitespace
from mailfilter.message.headers.parsing import decode_field
from mailfilter.message.headers.tagging import is_own_field
from mailfilter.message.html.links import Anchor
from mailfilter.message.parsed import ParsedMessage
from mailfilter.message.parsing import MessageParser
from mailfilter.policy.rule_addresses import AddressIndex
from mailfilter.text.domains import get_registrable_domain
from mailfilter.text.tokenizer import fold_text_cached

if TYPE_CHECKING:
    from mailfilter.policy.rule_text import TextIndex

_MAX_VERBATIM_PART_COUNT = 10


class ContentIndex:
    def __init__(self, local_domains: tuple[str, ...]) -> None:
        self._local_domains = local_domains
        self._match_host_cached = lru_cache(maxsize=8192)(self._match_host)
        # For each key, the mask of the rules that have that condition.
        self._masks_by_key: defaultdict[str, int] = defaultdict(int)
        self._all_rules_mask = 0
        self._links = AddressIndex()
        self._texts_by_key = defaultdict[str, "TextIndex"](_create_text_index)
        self._texts_by_field_name = defaultdict[bytes, "TextIndex"](_create_text_index)

    def add(self, key: str, value: str, rule_bit: int) -> None:
        self._masks_by_key[key] |= rule_bit
        self._all_rules_mask |= rule_bit
        if key == "link":
            self._links.add([value], rule_bit)
        elif key == "attachment":
            self._texts_by_key[key].add_glob(normalize_typed_address(value).strip(), rule_bit)
        elif key == "header":
            name, text = split_header_condition(value)
            if is_own_field(name.encode()):
                raise ValueError("mailfilter removes that field from incoming mail")
            self._texts_by_field_name[name.encode()].add(text, rule_bit)
        else:
            self._texts_by_key[key].add(value, rule_bit)

    def compile(self) -> None:
        for index in (*self._texts_by_key.values(), *self._texts_by_field_name.values()):
            index.compile()

    def match(self, messages: Sequence[MessageParser]) -> list[int]:
        """Return for each message the mask of the rules that have content conditions, all of which it satisfies."""
        masks = [self._all_rules_mask] * len(messages)
        # Testing one condition on all messages keeps its automaton in the CPU caches.
        for key, key_mask in self._masks_by_key.items():
            for index, message in enumerate(messages):
                if masks[index] & key_mask:
                    masks[index] &= self._match_condition(key, message) | ~key_mask
        return masks

    def _match_condition(self, key: str, message: MessageParser) -> int:
        parsed, mask = message.parse_content(), 0
        if key == "link":
            return self._match_links(parsed.links)
        if key == "header":
            for name, value in message.header.select_fields(self._texts_by_field_name.keys()):
                text = normalize_whitespace(decode_field(value, message.charset))
                mask |= self._texts_by_field_name[name].match(text)
            return mask
        index = self._texts_by_key[key]
        if key == "attachment":
            for path in {file.name for file in parsed.attachments}:
                mask |= index.match(path) | (index.match(path.rpartition("/")[2]) if "/" in path else 0)
            return mask
        if key == "from_name":
            return index.match(split_mailbox(parsed.sender)[0])
        if key == "subject":
            return index.match(parsed.subject, _get_folded_fields(parsed)[0])
        # The classifier's text omits repeated words from a long part, which would break up a phrase.
        for text in message.verbatim_texts[:_MAX_VERBATIM_PART_COUNT]:
            if (text := normalize_whitespace(text)) != parsed.text:
                mask |= index.match(text)
        return mask | index.match(parsed.text, _get_folded_fields(parsed)[1])

    def _match_links(self, links: Sequence[Anchor]) -> int:
        mask = 0
        for target in {link.target for link in links}:
            if target[:7].lower() == "mailto:":
                mask |= self._links.match([unquote(target[7:].partition("?")[0])])
            for host in list_link_hosts(target, self._local_domains):
                mask |= self._match_host_cached(host)
        return mask

    def _match_host(self, host: str) -> int:
        return self._links.match({f"@{host}", f"@{get_registrable_domain(host)}"})


def _create_text_index() -> TextIndex:
    from mailfilter.policy.rule_text import TextIndex

    return TextIndex()


def _get_folded_fields(parsed: ParsedMessage) -> Sequence[str | None]:
    """Return the subject and the text as the tokenizer folded them, or None where they cannot be told apart."""
    joined = join_text_fields(parsed)
    if not joined.isascii():
        folded = fold_text_cached(joined)
        if len(fields := folded.split(TEXT_FIELD_SEPARATOR)) == 3 and f" .{TEXT_FIELD_SEPARATOR}" not in folded:
            return fields
    return None, None
