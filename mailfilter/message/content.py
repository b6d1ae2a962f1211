"""Combines a message's displayed parts with what its attachments, PDF files and QR codes contain. Never raises."""

from mailfilter.message.attachments.extraction import AttachmentExtractor
from mailfilter.message.body.extraction import Body, extract_body
from mailfilter.message.body.links import truncate_links

# This many decoded links precede the body's, so that padding in neither can displace all links of the other.
_LEADING_LINK_COUNT = 10


def extract_content(extractor: AttachmentExtractor) -> Body:
    """Return the content of `extractor.parts`, to which this adds the text of `extractor.pdfs`."""
    body = None if extractor.pdfs else extract_body(extractor.parts)
    if body and not (extractor.images or body.images or body.drawings):
        return body
    from mailfilter.message.media.decoder import MediaDecoder

    decoder = MediaDecoder()
    for text in decoder.read_pdfs(extractor.pdfs):
        extractor.add_pdf_text(text)
    body = body or extract_body(extractor.parts)
    decoder.read_drawings(body.drawings)
    decoder.read_images(extractor.images + body.images)
    links = sorted(dict.fromkeys(decoder.links), key=lambda link: link.origin != "qr_code")
    links[_LEADING_LINK_COUNT:_LEADING_LINK_COUNT] = body.links
    return body._replace(links=truncate_links(links), flags=body.flags + decoder.flags)
