"""Renders the Jinja templates. HTML templates escape every value, so mail text cannot inject markup."""

import re
import time
from datetime import date
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape
from markupsafe import Markup, escape

from mailfilter.text.printable import escape_unprintable
from mailfilter.web.language import Language, Translator

# A joiner has an effect only after an emoji, or in the Arabic and Indic scripts.
_JOINABLE_CHARACTERS = r"\u0600-\u0dff\u2190-\u2bff\ufe0f\U0001f000-\U0001faff"
# Soft hyphens, zero-width spaces, direction marks, the tags of flag emoji, and joiners that have no effect.
_INVISIBLE_PATTERN = re.compile(
    rf"[\xad\u061c\u200b\u200e\u200f\u2060-\u2064\ufeff\U000e0020-\U000e007f]|(?<![{_JOINABLE_CHARACTERS}])[\u200c\u200d]"
)
# White space, the remaining joiners, and emoji, some of which are newer than Python's Unicode database.
_TYPOGRAPHY_PATTERN = re.compile(r"([\t\u2000-\u200a\u202f\u205f\u200c\u200d\U0001f000-\U0001faff]+)")


def render_template(template: str, language: Language, **values: object) -> str:
    return get_environment(language).get_template(template).render(values)


@cache
def get_environment(language: Language) -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=select_autoescape(),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals.update(_=Translator(language), language=language, load_stylesheet=_load_stylesheet)
    environment.filters.update(
        sanitize=sanitize_mail_text,
        sanitize_address=escape_unprintable,
        format_number="{:,}".format,
        format_size=_format_size,
        format_code=_format_inline_code,
        format_time=lambda timestamp: _format_timestamp(timestamp, language),
        format_date=lambda day: _format_date(day, language),
        format_iso_time=lambda timestamp: time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp)),
    )
    return environment


def sanitize_mail_text(text: str | bytes) -> str:
    """Escape control and bidirectional characters in `text`, so that it cannot reorder the surrounding line.

    Typographic spaces and meaningful joiners are kept, and other invisible formatting is dropped. An envelope address,
    which is bytes, is escaped in full.
    """
    if isinstance(text, bytes):
        return escape_unprintable(text.decode(errors="backslashreplace"))
    if text.isprintable():
        return text
    parts = _TYPOGRAPHY_PATTERN.split(_INVISIBLE_PATTERN.sub("", text))
    return "".join(part if index % 2 else escape_unprintable(part) for index, part in enumerate(parts))


def _load_stylesheet() -> Markup:
    return Markup(files(__package__).joinpath("static/site.css").read_text("utf-8"))


def _format_inline_code(text: str) -> Markup:
    """Escape `text`, and convert its backtick spans to `<code>` elements."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _format_size(size: float) -> str:
    unit, scale = ("GB", 1 << 30) if size >= 1 << 30 else ("MB", 1 << 20) if size >= 1 << 20 else ("KB", 1 << 10)
    return f"{size / scale:.1f}".removesuffix(".0") + f" {unit}"


def _format_date(day: date, language: Language) -> str:
    return f"{day.month}月{day.day}日" if language == "zh" else f"{day.day} {day:%b}"


def _format_timestamp(timestamp: float, language: Language) -> str:
    day = date.fromtimestamp(timestamp)
    date_text = _format_date(day, language) if (date.today() - day).days < 300 else day.isoformat()
    return f"{date_text} {time.strftime('%H:%M', time.localtime(timestamp))}"
