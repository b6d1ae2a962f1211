"""Builds PDF files from their specification, and QR codes as images, characters and tables."""

import hashlib
import io
import struct
import zlib

import zxingcpp
from PIL import Image

_PASSWORD_PADDING = bytes.fromhex("28bf4e5e4e758a4164004e56fffa01082e2e00b6d0683e802f0ca9fe6453697a")
_FONTS = (
    b"/Font<</Latin<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>"
    b"/Chinese<</Type/Font/Subtype/Type0/BaseFont/STSong-Light/Encoding/GBK-EUC-H/DescendantFonts[<</Type/Font"
    b"/Subtype/CIDFontType0/BaseFont/STSong-Light/CIDSystemInfo<</Registry(Adobe)/Ordering(GB1)/Supplement 2>>>>]>>>>"
)


def make_qr_modules(payload):
    """Return the rows of the code for `payload`, without a quiet zone. A dark module is True."""
    barcode = zxingcpp.create_barcode(payload, zxingcpp.BarcodeFormat.QRCode)
    pixels = memoryview(zxingcpp.write_barcode_to_image(barcode, add_quiet_zones=False))
    return [[pixel == 0 for pixel in row] for row in pixels.tolist()]


def make_qr_image(payload, module_size=4, margin=16):
    modules = make_qr_modules(payload)
    code = Image.frombytes("L", (len(modules),) * 2, bytes(0 if is_dark else 255 for row in modules for is_dark in row))
    width = module_size * len(modules)
    image = Image.new("L", (width + 2 * margin,) * 2, 255)
    image.paste(code.resize((width, width), Image.Resampling.NEAREST), (margin, margin))
    return image


def encode_image(image, image_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def make_qr_png(payload):
    return encode_image(make_qr_image(payload))


def make_blank_png(width, height):
    """Return a 1-bit PNG without allocating its pixels."""

    def make_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    pixels = b"IDAT" + compress_repeated(bytes(1 + (width + 7) // 8), height)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(make_chunk, (header, pixels, b"IEND")))


def compress_repeated(block, count):
    """Return a zlib stream of `count` copies of `block`, without its final block. Only two copies are compressed."""
    compressor = zlib.compressobj()
    first, second = (compressor.compress(block) + compressor.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return first + second * (count - 1)


def render_qr_text(payload, dark="██", light="  ", line_break="\n"):
    return line_break.join("".join(dark if is_dark else light for is_dark in row) for row in make_qr_modules(payload))


def render_qr_half_blocks(payload, characters=" ▀▄█", margin=0):
    modules = make_qr_modules(payload)
    blank_row = [False] * (len(modules) + 2 * margin)
    rows = (
        [blank_row] * margin
        + [[False] * margin + row + [False] * margin for row in modules]
        + [blank_row] * (margin + 1)
    )
    return "\n".join(
        "".join(characters[upper + 2 * lower] for upper, lower in zip(upper_row, lower_row, strict=True))
        for upper_row, lower_row in zip(rows[::2], rows[1::2], strict=False)
    )


def render_qr_table(payload, dark='<td bgcolor="#000"></td>', light="<td></td>", attributes=""):
    return f"<table {attributes}><tr>{render_qr_text(payload, dark, light, '</tr>\n<tr>')}</tr></table>"


def make_pdf_text(text):
    """Return the page content that shows `text`, in a CID font unless it is ASCII."""
    font = b"Latin" if text.isascii() else b"Chinese"
    return b"BT/%s 12 Tf 50 700 Td<%s>Tj ET\n" % (font, text.encode("gbk").hex().encode())


def make_pdf_qr_code(payload, width=57):
    """Return the page content that draws a code of `width` points as rectangles."""
    modules = make_qr_modules(payload)
    cells = [(x, y) for y, row in enumerate(modules) for x, is_dark in enumerate(row) if is_dark]
    scale = width / len(modules)
    return b"q %f 0 0 %f 100 400 cm " % (scale, -scale) + b"".join(b"%d %d 1 1 re " % cell for cell in cells) + b"f Q\n"


def make_pdf(*page_contents, link_targets=(), user_password=None, stream_entries=b""):
    """Return a PDF with `link_targets` on each page, encrypted with 40-bit RC4 unless `user_password` is None."""
    trailer, key = b"", None
    if user_password is not None:
        owner_hash, file_id = bytes(32), bytes(16)
        padded_password = (user_password + _PASSWORD_PADDING)[:32]
        key = hashlib.md5(padded_password + owner_hash + struct.pack("<i", -4) + file_id).digest()[:5]
        values = [value.hex().encode() for value in (owner_hash, _apply_rc4(key, _PASSWORD_PADDING), file_id, file_id)]
        trailer = b"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<%s>/U<%s>>>/ID[<%s><%s>]" % tuple(values)

    def apply_encryption(data, number):
        return _apply_rc4(hashlib.md5(key + struct.pack("<IB", number, 0)).digest()[:10], data) if key else data

    page_numbers = range(3, 3 + 2 * len(page_contents), 2)
    references = b" ".join(b"%d 0 R" % number for number in page_numbers)
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", b"<</Type/Pages/Count %d/Kids[%s]>>" % (len(page_numbers), references)]
    for number, content in zip(page_numbers, page_contents, strict=True):
        annotations = b"".join(
            b"<</Subtype/Link/Rect[50 690 200 720]/A<</S/URI/URI<%s>>>>>"
            % apply_encryption(url.encode(), number).hex().encode()
            for url in link_targets
        )
        objects += [
            b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 595 842]/Resources<<%s>>/Annots[%s]/Contents %d 0 R>>"
            % (_FONTS, annotations, number + 1),
            b"<</Length %d%s>>stream\n%s\nendstream"
            % (len(content), stream_entries, apply_encryption(content, number + 1)),
        ]
    data, table = b"%PDF-1.4\n", b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, content in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(data)
        data += b"%d 0 obj\n%s\nendobj\n" % (number, content)
    trailer = b"trailer<</Size %d/Root 1 0 R%s>>\nstartxref\n%d\n%%%%EOF\n" % (len(objects) + 1, trailer, len(data))
    return data + table + trailer


def make_pdf_bomb():
    """Return a PDF of a few KB whose page content decompresses to 1 GB."""
    content = zlib.compress(compress_repeated(b" " * (1 << 20), 1024))
    return make_pdf(content, stream_entries=b"/Filter[/FlateDecode/FlateDecode]")


def make_slow_pdf(text):
    """Return a PDF that shows `text` and takes minutes to render."""
    strokes = b"500 w 0 0 m 595 842 l 0 842 l 595 0 l B*\n" * 20_000
    return make_pdf(zlib.compress(make_pdf_text(text) + strokes), stream_entries=b"/Filter/FlateDecode")


def _apply_rc4(key, data):
    state, swap_index = list(range(256)), 0
    for index in range(256):
        swap_index = (swap_index + state[index] + key[index % len(key)]) % 256
        state[index], state[swap_index] = state[swap_index], state[index]
    output, swap_index = bytearray(), 0
    for position, byte in enumerate(data, 1):
        index = position % 256
        swap_index = (swap_index + state[index]) % 256
        state[index], state[swap_index] = state[swap_index], state[index]
        output.append(byte ^ state[(state[index] + state[swap_index]) % 256])
    return bytes(output)
