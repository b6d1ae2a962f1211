"""Detects offers of fake invoices, the commonest Chinese spam, so that it is caught without training. Never raises."""

import re
from functools import cache
from typing import NamedTuple

from mailfilter.text.folding import fold_text

_MAX_SCANNED_LENGTH = 1500
# 票 and the homophones that replace it. Traditional script writes these the same.
_INVOICE_CHARACTERS = "票漂飘飄嘌瞟"


class InvoiceOffer(NamedTuple):
    """`is_offered`: invoices are issued for third parties, or are surplus. `has_terms`: with a rate or a guarantee."""

    is_offered: bool = False
    has_terms: bool = False


def detect_invoice_offer(subject: str, text: str) -> InvoiceOffer:
    scanned = f"{subject} {text[:_MAX_SCANNED_LENGTH]}"
    if scanned.isascii() or not any(character in scanned for character in _INVOICE_CHARACTERS):
        return InvoiceOffer()
    # Spaces and punctuation are removed, since spam inserts them inside words.
    letters = re.sub(r"[\W_]+", "", fold_text(scanned))
    offer_pattern, terms_pattern = _compile_patterns()
    is_offered = bool(offer_pattern.search(letters))
    return InvoiceOffer(is_offered, is_offered and bool(terms_pattern.search(letters)))


@cache
def _compile_patterns() -> tuple[re.Pattern[str], re.Pattern[str]]:
    invoice = f"(?:发[{_INVOICE_CHARACTERS}]|税票|票据)"
    # Tax offices lawfully issue invoices for small businesses, and that is called 代开 too.
    issue_for_others = "(?<!税务局)(?<!税局)(?<!机关)(?<!申请)[代玳]开"
    offer = (
        f"{issue_for_others}.{{0,20}}{invoice}|{invoice}.{{0,30}}(?:{issue_for_others}|[对向]外)"
        f"|(?:多余|剩余|余额|富余|结余).{{0,20}}{invoice}"
    )
    terms = "[点嚸]数|税点|低点|点低|保真|真票|验.{0,4}后.{0,2}付|优惠(?!政策)|进项较多|加[微薇]|[微薇]信同号"
    return re.compile(offer), re.compile(terms)
