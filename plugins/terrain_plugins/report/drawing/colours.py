"""The two themes. Plots are made in the light one, and the page swaps each colour for its dark twin."""

import colorsys

# By CSS variable: light, dark.
THEME = {
    "paper": ("#ffffff", "#12161c"),
    "card": ("#f4f5f7", "#1c222b"),
    "ink": ("#1c2128", "#e4e8ee"),
    "faint": ("#59636e", "#9aa5b1"),
    "rule": ("#dfe3e8", "#2e3641"),
    "link": ("#0b62c4", "#74b4ff"),
    "alarm": ("#b4430a", "#ffa569"),
    "low": ("#1f66b3", "#5aaeff"),
    "high": ("#c23b22", "#ff7b5e"),
    "level": ("#eef0f2", "#222933"),
}
SERIES = {
    "#1f6fc4": "#62aaff",
    "#e07b00": "#ffab45",
    "#12906a": "#3fcf9f",
    "#c2408f": "#f283c3",
    "#7a5cd0": "#b29cff",
    "#8a6a2f": "#cfae72",
    "#1ba3bd": "#56d4ea",
    "#d13b3b": "#ff7676",
    "#6f8f12": "#b5d44e",
    "#5d6b7a": "#a4b1bf",
}
DARK_TWINS = dict(THEME.values()) | SERIES
PAPER, CARD, INK, FAINT, RULE, _, _, LOW, HIGH, LEVEL = (light for light, _ in THEME.values())

_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "star")
_GOLDEN_TURN = 0.381966  # of the colour wheel: no multiple of it comes back to the start


def series_colour(index: int) -> str:
    """Past the chosen ten come ever new hues, at lightnesses that show in both themes."""
    if index < len(SERIES):
        return [*SERIES][index]
    return _hex(hue=index * _GOLDEN_TURN % 1, lightness=(0.4, 0.62, 0.5)[index % 3], saturation=0.6)


def series_symbol(index: int) -> str:
    """Each ten series have a marker of their own, since many hues are hard to tell apart."""
    return _SYMBOLS[index // len(SERIES) % len(_SYMBOLS)]


def depth_colour(share: float) -> str:
    """Blue for the first layer (0), through green, to amber for the last (1)."""
    return _hex(hue=0.6 - 0.49 * share, lightness=0.5 - 0.3 * share * (1 - share), saturation=0.72)


def _hex(hue: float, lightness: float, saturation: float) -> str:
    return "#" + "".join(f"{round(255 * c):02x}" for c in colorsys.hls_to_rgb(hue, lightness, saturation))
