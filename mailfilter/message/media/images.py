"""Reads the QR codes in an image. Runs in the child process, and raises on a corrupt or oversized image."""

import math
from collections.abc import Buffer, Iterator
from importlib import import_module
from io import BytesIO

import zxingcpp
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from mailfilter.message.media.content import DecodedContent

# The largest image that is decoded, and the size to which an image is reduced before the search.
MAX_PIXEL_COUNT = 25_000_000
MAX_SCAN_PIXEL_COUNT = 2_000_000
MAX_CODE_COUNT = 10
# In modules.
MIN_CODE_WIDTH = 21

# A smaller image may have only one pixel per module, which HTML enlarges.
_MIN_SCAN_PIXEL_COUNT = 15_000
# Pillow's other formats do not occur in mail, and one of them starts Ghostscript.
_FORMATS = ("Png", "Jpeg", "Gif", "Bmp", "WebP", "Tiff", "Avif")
_LIGHT_LEVEL = 200

ImageFile.LOAD_TRUNCATED_IMAGES = True  # mail clients display them too


def iter_image_content(data: bytes) -> Iterator[DecodedContent]:
    image = _open_image(data)
    if min(image.size) < MIN_CODE_WIDTH or image.width * image.height > MAX_PIXEL_COUNT:
        return
    # A JPEG decoder can skip the color channels, and reduce the size by a power of two.
    factor = _compute_reduction_factor(image)
    image.draft("L", (image.width // factor or 1, image.height // factor or 1))
    yield DecodedContent(pixel_count=image.width * image.height)
    grayscale = _convert_to_grayscale(image)
    yield DecodedContent(qr_payloads=read_qr_codes(grayscale.reduce(_compute_reduction_factor(grayscale))))


def read_qr_codes(grayscale: Image.Image) -> list[str]:
    """Return the payloads of the QR codes in `grayscale`, which may be rotated, mirrored or inverted."""
    if grayscale.width * grayscale.height < _MIN_SCAN_PIXEL_COUNT:
        grayscale = ImageOps.scale(grayscale, 3, Image.Resampling.NEAREST)
    return read_pixel_qr_codes(grayscale.tobytes(), *grayscale.size)


def read_pixel_qr_codes(buffer: Buffer, width: int, height: int) -> list[str]:
    """Like `read_qr_codes`, for a `buffer` of `height` rows of `width` bytes."""
    pixels = memoryview(buffer).cast("B").cast("B", (height, width))
    codes = zxingcpp.read_barcodes(
        pixels, zxingcpp.BarcodeFormats(zxingcpp.BarcodeFormat.QRCodeModel2), text_mode=zxingcpp.TextMode.Plain
    )
    return [code.text for code in codes[:MAX_CODE_COUNT]]


def _open_image(data: bytes) -> Image.Image:
    for name in _FORMATS:
        # Importing one plugin at a time keeps Pillow from importing all of them.
        import_module(f"PIL.{name}ImagePlugin")
        try:
            return Image.open(BytesIO(data), formats=[name])
        except UnidentifiedImageError:
            continue
    raise ValueError("unsupported image format")


def _compute_reduction_factor(image: Image.Image) -> int:
    return math.ceil(math.sqrt(image.width * image.height / MAX_SCAN_PIXEL_COUNT))


def _convert_to_grayscale(image: Image.Image) -> Image.Image:
    """Convert `image`, filling transparent areas with white, or with black if no opaque pixel is dark."""
    if not image.has_transparency_data:
        return image.convert("L")
    luminance, alpha = image.convert("LA").split()
    is_light = not any(luminance.histogram(alpha)[:_LIGHT_LEVEL])
    return Image.composite(luminance, Image.new("L", image.size, 0 if is_light else 255), alpha)
