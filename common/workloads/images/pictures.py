"""Decoding one image file, whatever its colours, size and orientation."""

import warnings
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

MAX_PIXELS = 64_000_000
SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)
# Pillow goes by content, not suffix, and would hand some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # ours is stricter


def decode(file: Path | IO[bytes], at_least: int = 0) -> Image.Image:
    """The image, upright and in RGB. A large JPEG is decoded smaller, if `at_least` allows."""
    with Image.open(file, formats=FORMATS) as stored:
        if stored.width * stored.height > MAX_PIXELS:
            raise ValueError(f"{stored.width} x {stored.height} is over {MAX_PIXELS} pixels")
        if at_least:
            stored.draft("RGB", (at_least, at_least))
        stored.load()
        ImageOps.exif_transpose(stored, in_place=True)
        if stored.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
            return Image.fromarray((np.asarray(stored) >> 8).astype(np.uint8)).convert("RGB")
        if stored.mode == "F":
            raise ValueError("floating-point pixels have no fixed range: save 8 or 16 bits")
        stored.info.pop("transparency", None)
        return stored if stored.mode == "RGB" else stored.convert("RGB")


def fit(image: Image.Image, size: int, mirror: bool = False) -> np.ndarray:
    """The centre square, scaled to size x size x 3 bytes."""
    if image.size != (size, size):
        image = ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)
    return np.asarray(ImageOps.mirror(image) if mirror else image)
