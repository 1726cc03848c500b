"""Numbers and names as people read them: the same on a terminal, on a page and in Markdown."""

import math
import re
from collections.abc import Iterable

from terrain.terminal import plain

ROUNDING_ERROR = 1e-12  # a statistic this small is a zero that went through float64 arithmetic
# An underscore inside a word is no emphasis, and tensor names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]|~#$!]|(?<![^\W_])_|_(?![^\W_])|(?<=:)/(?=/)|(?<=www)\.")


def format_number(value: float | None, *, signed: bool = False, extra_digits: int = 0) -> str:
    """Write a number as every screen and page does.

    Args:
        value: None stands for a number that is missing.
        signed: Write a plus too.
        extra_digits: More digits, to tell close values apart.

    Returns:
        Three decimals for cosines and shares, three digits for the rest, and a dash for None.

    Example:
        >>> terrain.format_number(0.99731), terrain.format_number(412.3), terrain.format_number(0.00012)
        ('0.997', '412', '1.2e-4')
    """
    if value is None:
        return "–"
    size, sign = abs(value), "+" if signed else ""
    if size >= 1e5 or ROUNDING_ERROR < size < 5e-4:
        return _scientific(value, sign, 1 + extra_digits)
    decimals = sum(size < limit for limit in (100, 10, 2))  # none from 100 on, and three below 2
    return f"{value:{sign}z.{decimals + extra_digits}f}"


def format_percent(share: float | None, *, signed: bool = False) -> str:
    """Write a share as a percentage.

    Args:
        share: 1 is the whole, and None is missing.
        signed: Write a plus too.

    Returns:
        At least two significant digits, so that only zero reads as zero; a dash for None.

    Example:
        >>> terrain.format_percent(0.1234), terrain.format_percent(0.000034), terrain.format_percent(0)
        ('12.3%', '0.0034%', '0%')
    """
    if share is None:
        return "–"
    if share == 0:
        return "0%"
    percent, sign = 100 * share, "+" if signed else ""
    if not 1e-4 <= abs(percent) < 1e6:
        return _scientific(percent, sign, 1) + "%"
    decimals = 1 if abs(percent) >= 10 else max(2, 1 - math.floor(math.log10(abs(percent))))
    return f"{percent:{sign},.{decimals}f}%"


def escape_markdown(text: str) -> str:
    """Keep a user's text from being read as markup.

    Args:
        text: Such as a tensor's name.

    Returns:
        What Markdown shows as that text, in a table's cell too.

    Example:
        >>> print(terrain.escape_markdown("a|b *c*"))
        a\\|b \\*c\\*
    """
    text = _MARKUP.sub(r"\\\g<0>", plain(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def first_few(names: Iterable[str], most: int = 6) -> str:
    """The first distinct names and a count of the rest, as in "a, b and 3 more"."""
    distinct = list(dict.fromkeys(names))
    rest = f" and {len(distinct) - most:,} more" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + rest


def _scientific(value: float, sign: str, decimals: int) -> str:
    digits, _, exponent = f"{value:{sign}.{decimals}e}".partition("e")
    return f"{digits}e{int(exponent)}" if exponent else digits  # NaN and infinity have none
