"""Parses CSS lengths and colors, precisely enough to distinguish visible from hidden text. Never raises."""

import re

# Red, green and blue, from 0 to 255.
type Color = tuple[int, ...]
UNKNOWN_COLOR: Color = ()
TRANSPARENT: Color = (-1,)

_LENGTH_PATTERN = re.compile(r"([-+]?(?:\d{1,9}\.?\d{0,9}|\.\d{1,9}))([a-z%]*)")
_COLOR_PATTERN = re.compile(r"#?([0-9a-f]{8}|[0-9a-f]{6}|[0-9a-f]{3,4})\b|rgba?\(([\d.,\s/]*+)\)|([a-z]+)")
_NAMED_COLORS = {
    "white": "ffffff", "snow": "fffafa", "ivory": "fffff0", "ghostwhite": "f8f8ff", "whitesmoke": "f5f5f5",
    "mintcream": "f5fffa", "black": "000000", "gray": "808080", "grey": "808080", "silver": "c0c0c0",
    "red": "ff0000", "maroon": "800000", "yellow": "ffff00", "olive": "808000", "lime": "00ff00", "green": "008000",
    "aqua": "00ffff", "teal": "008080", "blue": "0000ff", "navy": "000080", "fuchsia": "ff00ff", "purple": "800080",
}  # fmt: skip
_PIXELS_PER_UNIT = {
    "em": 16.0,
    "rem": 16.0,
    "%": 0.16,
    "pt": 1.33,
    "in": 96.0,
    "cm": 38.0,
    "mm": 3.8,
    "vw": 8.0,
    "vh": 6.0,
}
# Colors that differ by at most this much in every channel are indistinguishable.
_MAX_CHANNEL_DIFFERENCE = 12


def is_low_contrast(color: Color, background_color: Color) -> bool:
    if color == TRANSPARENT:
        return background_color != UNKNOWN_COLOR  # a gradient may show through the letters
    return (
        len(color) == len(background_color) == 3
        and abs(color[0] - background_color[0]) <= _MAX_CHANNEL_DIFFERENCE
        and abs(color[1] - background_color[1]) <= _MAX_CHANNEL_DIFFERENCE
        and abs(color[2] - background_color[2]) <= _MAX_CHANNEL_DIFFERENCE
    )


def parse_numbers(value: str) -> list[float]:
    return [float(number) for number, _ in _LENGTH_PATTERN.findall(value)]


def parse_font_shorthand_size(font: str) -> str:
    sizes = (word.split("/")[0] for word in font.split()[:6])
    return next((size for size in sizes if size == "0" or (_LENGTH_PATTERN.match(size) and not size.isdigit())), "")


def parse_pixels(value: str) -> float:
    length = _LENGTH_PATTERN.match(value)
    return float(length[1]) * _PIXELS_PER_UNIT.get(length[2], 1.0) if length else 16.0


def parse_color(value: str) -> Color:
    match = _COLOR_PATTERN.match(value)
    if match is None:
        return UNKNOWN_COLOR
    digits, channels, name = match.groups()
    if channels:
        numbers = parse_numbers(channels)
        return TRANSPARENT if numbers[3:] and numbers[3] < 0.06 else tuple(map(int, numbers[:3]))
    if name == "transparent":
        return TRANSPARENT
    digits = digits or _NAMED_COLORS.get(name, "")
    octets = bytes.fromhex(digits if len(digits) >= 6 else "".join(2 * digit for digit in digits))
    return TRANSPARENT if octets[3:] and octets[3] < 16 else tuple(octets[:3])
