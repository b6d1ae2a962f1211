"""The bounded, immutable result of parsing a message: the input of the signals and the source of the Excerpt."""

from typing import NamedTuple

from mailfilter.message.attachments.extraction import AttachedFile
from mailfilter.message.html.links import Anchor


class ParsedMessage(NamedTuple):
    """No field contains a NUL."""

    # The fields that the sender and relays wrote, not decoded.
    header: bytes = b""
    subject: str = ""
    text: str = ""
    # The distinct words of the attachments' file names.
    file_names: str = ""
    # Structure that is not in the text: part types, link targets, HTML tags and evasion markers.
    markup: str = ""
    # The first From field, and the Reply-To field, decoded.
    sender: str = ""
    reply_to: str = ""
    # The links that a user can follow.
    links: tuple[Anchor, ...] = ()
    # The attached files and the members of attached archives.
    attachments: tuple[AttachedFile, ...] = ()
    # Any of: image, short-body, password-form (in an attached page), disguised (From or Subject), disguised-body,
    # rtl-override, encrypted, encrypted-archive, encrypted-document, encoded-script (an attached page that shows
    # little else), too-complex and discussion-list.
    flags: frozenset[str] = frozenset()
