"""Validates image files before training, and decodes them when their batch is built.

A tokenised row stores the path of each image, never its pixels.
"""

import io
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

import pyarrow
from PIL import Image, ImageOps

from ds_toolkit.data.checksums import signed_checksum
from ds_toolkit.data.fields import BadRowError
from ds_toolkit.data.media import recorded_stamp, stamp_of, unchanged_bytes
from ds_toolkit.errors import first_line

# Pillow reads more formats, but it runs external programs for some of them.
FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm")
# Pillow's default limit, above which it suspects a decompression bomb.
MOST_PIXELS = 89_478_485


class RowImage(TypedDict):
    """The file, the size and the token positions of one image in a row."""

    # Empty for a dummy image, which has no file.
    path: str
    # `stamp` holds the file's size and modification times. `checksum` covers the file's bytes.
    stamp: str
    checksum: int
    # The size at which the processor receives the image, after any scaling down to --max_pixels.
    width: int
    height: int
    # The range of the image's tokens in the row.
    start: int
    end: int
    # How many pixel values the vision tower receives for this image.
    values: int


COLUMN = pyarrow.list_(
    pyarrow.struct(
        {name: pyarrow.string() if kind is str else pyarrow.int64() for name, kind in RowImage.__annotations__.items()}
    )
)


def made_up(width: int, height: int) -> RowImage:
    """Return a dummy image of this size, which has no file."""
    return RowImage(path="", stamp="", checksum=0, width=width, height=height, start=0, end=0, values=0)


def moved(images: list[RowImage], offset: int) -> list[RowImage]:
    """Return a row's images with their token positions increased by `offset`, as when tokens are put before the row."""
    return [image | {"start": image["start"] + offset, "end": image["end"] + offset} for image in images]


def within(images: list[RowImage], start: int, end: int) -> list[RowImage]:
    """Return the images whose tokens all lie between positions `start` and `end` of a row.

    The token positions in the result are counted from `start`.
    """
    return moved([image for image in images if start <= image["start"] and image["end"] <= end], -start)


def inspect_image(path: str, max_pixels: int | None) -> RowImage:
    """Decode an image file completely, so that a bad file is found before training, and return its `RowImage`."""
    stamp = recorded_stamp(path)
    try:
        if not Path(path).is_file():
            raise BadRowError(f"there is no image {path}. Correct its path, or give --image_folder")
        data = Path(path).read_bytes()
        with warnings.catch_warnings(action="ignore"):
            width, height = _decoded(data).size
    except Image.DecompressionBombError:
        raise BadRowError(f"the image {path} has more than {MOST_PIXELS:,} pixels. Store a smaller one") from None
    except Image.UnidentifiedImageError:
        raise BadRowError(f"{path} is not an image in one of {', '.join(FORMATS)}. Convert or replace it") from None
    # Pillow's decoders raise ValueError and SyntaxError for damaged files.
    except (OSError, ValueError, SyntaxError) as error:
        raise BadRowError(f"the image {path} cannot be read ({first_line(error)}). Replace it") from None
    scale = min(1.0, ((max_pixels or width * height) / (width * height)) ** 0.5)
    size = made_up(max(1, int(width * scale)), max(1, int(height * scale)))
    return size | {"path": path, "stamp": stamp, "checksum": signed_checksum(data)}


def pixels_of(image: RowImage) -> Image.Image:
    """Load a row's image from its file, resized to the width and height in `image`.

    Raise `UserError` if the file has changed since the row was tokenised.
    """
    size, path = (image["width"], image["height"]), image["path"]
    if not path:
        return Image.linear_gradient("L").resize(size).convert("RGB")
    data = unchanged_bytes(path, image["checksum"], "image")
    return _decoded(data).resize(size, Image.Resampling.BICUBIC)


def require_unchanged(images: Iterable[RowImage]) -> None:
    """Raise `UserError` if the file of any of these images is missing, or has changed since it was tokenised.

    This reports the problem early, rather than when the image is loaded for a batch. A file is read only if its size or
    modification times have changed.
    """
    for image in images:
        if stamp_of(image["path"]) != image["stamp"]:
            pixels_of(image)


def _decoded(data: bytes) -> Image.Image:
    """Decode an image to RGB, rotated as its EXIF data says, and with transparent areas on white."""
    image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
    if image.width * image.height > MOST_PIXELS:
        raise Image.DecompressionBombError
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        # Scale 16-bit greyscale to 8 bits, because `convert` would clip it.
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
