"""Text helpers: decoding files, making untrusted text safe to display, and formatting numbers."""

import codecs
import re
from collections.abc import Iterable, Sequence

# Matches C0 and C1 controls other than tab and newline, line and paragraph separators, bidirectional controls and lone
# surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _escape(match: re.Match[str]) -> str:
    code = ord(match.group())
    return chr(0x2400 + code) if code < 0x20 else f"<U+{code:04X}>"


def visible(text: str) -> str:
    """Replace the characters that a terminal would act on with visible ones. Use this for display, not storage."""
    return _UNSAFE.sub(_escape, text)


def one_line(text: str, limit: int) -> str:
    """Collapse all white space, and truncate the text to `limit` characters."""
    line = " ".join(text[: 4 * limit].split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def quoted_token(text: str) -> str:
    """Show a token on one line, in quotes that make its spaces visible."""
    if not text:  # A character that is split over several tokens goes to the last of them.
        return "(part of a character)"
    return '"' + text.replace("\n", "\\n").replace("\t", "\\t") + '"'


def unix_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode(data: bytes) -> str:
    """Decode UTF-8, or UTF-16 or UTF-32 with a byte order mark, and convert its line endings to Unix ones."""
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} has the byte 0x{data[error.start]:02x}, which is not UTF-8") from None
    if "\0" in text:
        raise ValueError("it holds NUL bytes, so it is binary, or UTF-16 without a byte order mark")
    return unix_newlines(text)


def size(byte_count: float) -> str:
    """Format a number of bytes, as in "1.5 GiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(byte_count) < 1024:
            decimals = 0 if unit == "B" or byte_count >= 100 else 1
            return f"{byte_count:.{decimals}f} {unit}"
        byte_count /= 1024
    return f"{byte_count:.1f} TiB"


def count(number: int) -> str:
    """Format a large number, as in "8.2B"."""
    for unit, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if number >= scale:
            return f"{number / scale:.1f}{unit}"
    return str(number)


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(items: Sequence[str], separator: str = ", ", most: int = 4) -> str:
    """Join the first few items and count the rest, as in "a, b, c, d and 3 more"."""
    rest = len(items) - most
    return separator.join(items[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def natural_order(name: str) -> str:
    """Return a sort key that puts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def without_file_name(where: str) -> str:
    """Shorten a place such as "line 58 of chats.jsonl" to "line 58"."""
    return where.partition(" of ")[0]


def percent(share: float) -> str:
    """Format a share as a whole percentage, without calling a small one zero."""
    return "<1%" if 0 < share < 0.01 else f"{share:.0%}"


def format_speed(tokens_per_s: float) -> str:
    """Format a decoding speed, with two significant digits if it is under 10 tokens a second."""
    return f"{tokens_per_s:.2g} tok/s" if tokens_per_s < 10 else f"{tokens_per_s:.0f} tok/s"


def ago(seconds: float) -> str:
    """Say roughly how long ago something happened, as in "3 hours ago"."""
    for unit, length in (("day", 86_400), ("hour", 3_600), ("minute", 60)):
        if seconds >= length:
            return f"{plural(int(seconds // length), unit)} ago"
    return "just now"


def shape(sizes: Iterable[int]) -> str:
    return "×".join(map(str, sizes))


def tally(counts: dict[str, int]) -> str:
    """Format counts by name as one comma-separated line, or "none" if there are none."""
    return ", ".join(f"{number} × {name}" for name, number in counts.items()) or "none"
