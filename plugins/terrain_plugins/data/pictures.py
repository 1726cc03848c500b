"""Finding picture files, and loading them as upright RGB squares."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff"}
# Pillow also knows EPS, which it would hand to Ghostscript to run.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
# The values that stand for white in grey pictures of more than 8 bits, which do not say which they use.
WHITES = (1, 2**8 - 1, 2**12 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)
TIFF_SAMPLE_FORMAT, UNSIGNED = 339, 1


def loose_name(name: str) -> str:
    """A relative path without what differs between systems: letter case, slashes and how accents are stored."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./").casefold()


def find_pictures(folder: Path) -> Iterator[Path]:
    """Pictures at any depth, except hidden ones. HEIC is among them so that it is reported, not passed over."""
    for path in sorted(folder.rglob("*")):
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.suffix.lower() in SUFFIXES | {".heic"} and not hidden and path.is_file():
            yield path


def load_picture(path: Path, size: int) -> Image.Image:
    """The picture as a viewer shows it, squashed to a square: a crop could cut off what a caption names."""
    with Image.open(path, formats=FORMATS) as stored:
        stored.draft(None, (2 * size, 2 * size))  # JPEG can decode a large photograph at a reduced scale
        unsigned = stored.mode == "I" and stored.getexif().get(TIFF_SAMPLE_FORMAT, UNSIGNED) == UNSIGNED
        picture = ImageOps.exif_transpose(stored)
    if picture.mode.startswith(("I", "F")):  # converting deep grey would clip it to white or to black
        levels = np.asarray(picture)
        picture = _in_eight_bits(levels.view(np.uint32) if unsigned else levels)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB").resize((size, size), Image.Resampling.BICUBIC)


def _in_eight_bits(levels: NDArray[np.generic]) -> Image.Image:
    """Scaled by the lowest usual white that fits; or by its own range, where that would leave it nearly black."""
    values = levels.astype(np.float64)
    finite = values[np.isfinite(values)]
    black, brightest = finite.min(initial=0), finite.max(initial=0)
    fitting = (white for white in WHITES if black == 0 and white / 17 < brightest <= white)
    white = next(fitting, brightest)
    shares = np.nan_to_num((values - black) / (white - black or 1)).clip(0, 1)
    return Image.fromarray(np.rint(255 * shares).astype(np.uint8))


def why_unreadable(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "not a picture in a known format"
    return f"unreadable: {getattr(error, 'strerror', None) or error}"
