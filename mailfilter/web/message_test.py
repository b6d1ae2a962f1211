"""The page on which the admin pastes or uploads a message, sees its classification, and can then train on it.

Nothing is stored before training: the response contains the message in the hidden form field `carried`.
"""

import base64
from io import BufferedReader, BytesIO
from itertools import islice

from starlette.datastructures import UploadFile
from starlette.responses import Response

from mailfilter.app.inspection import inspect_message
from mailfilter.app.train import learn_message
from mailfilter.errors import MailfilterError
from mailfilter.sources.entry import UnreadableSourceError
from mailfilter.sources.local.content import read_chunks, read_prefix, require_mail
from mailfilter.sources.local.mbox import is_mbox_start, split_messages
from mailfilter.web.context import Notice, PageError, RequestContext

MAX_MESSAGE_SIZE = 10 << 20
# Fits a message of MAX_MESSAGE_SIZE in base64.
MAX_REQUEST_SIZE = 14 << 20
_SOURCE_NAME = "upload"


def handle_message_test(context: RequestContext) -> Response:
    _, recipient = context.translate, context.get_form_value("recipient").strip()
    try:
        raw = _read_submitted_message(context)
    except UnreadableSourceError as error:
        text = _("That file is not a single mail message. Save the message as .eml or .msg, and choose that file.")
        context.notices.append(context.report_error(text, error))
        return context.render_page("message_test.html", 400, message=None, max_message_size=MAX_MESSAGE_SIZE)
    if len(raw) > MAX_MESSAGE_SIZE:
        raise PageError(413, "too-large")
    if not raw.strip():
        if context.request.method == "POST":
            context.notices.append(Notice("warning", _("Paste a message or choose a file first.")))
        return context.render_page("message_test.html", message=None, max_message_size=MAX_MESSAGE_SIZE)
    if (label := context.get_form_value("action")) in ("ham", "spam"):
        try:
            learn_message(context.engine, raw, spam=label == "spam")
            context.notices.append(Notice("success", _("Learned as spam") if label == "spam" else _("Learned as ham")))
        except MailfilterError as error:
            context.notices.append(context.report_error(_("That failed, and nothing was changed."), error))
    message = inspect_message(context.engine, raw, recipient)
    encoded = base64.b64encode(raw).decode()
    return context.render_page("message_test.html", message=message, recipient=recipient, encoded_message=encoded)


def _read_submitted_message(context: RequestContext) -> bytes:
    """Return the message, or b"" if the form is empty. Raise UnreadableSourceError for a file that is not mail."""
    upload = context.form.get("file")
    if isinstance(upload, UploadFile) and upload.size:
        return _read_mail_file(upload.file.read())
    try:
        carried = base64.b64decode(context.get_form_value("carried"))
    except ValueError:
        raise PageError(400, "bad-request") from None
    if carried:
        require_mail(_SOURCE_NAME, carried)
        return carried
    if not (pasted := context.get_form_value("text").lstrip("\ufeff").strip().encode(errors="replace")):
        return b""
    try:
        require_mail(_SOURCE_NAME, pasted)
    except UnreadableSourceError:  # it is a body with no header
        return b"Content-Type: text/plain; charset=utf-8\n\n" + pasted + b"\n"
    return pasted + b"\n"


def _read_mail_file(data: bytes) -> bytes:
    """Decompress, convert and check `data` as the commands do. An mbox must have exactly one message."""
    raw = read_prefix(read_chunks(_SOURCE_NAME, BufferedReader(BytesIO(data))), MAX_MESSAGE_SIZE + 1)
    if is_mbox_start(raw) and len(list(islice(split_messages(raw, iter(())), 2))) > 1:
        raise UnreadableSourceError(f"{_SOURCE_NAME}: it is an mbox with several messages")
    require_mail(_SOURCE_NAME, raw)
    return raw
