"""Image files: checking one before training, and decoding it when its step comes. Rows keep only where it lies."""

import io
import os
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TypedDict

import pyarrow
import xxhash
from PIL import Image, ImageOps

from ds_toolkit.data.checksums import signed_checksum
from ds_toolkit.data.fields import BadRowError
from ds_toolkit.errors import UserError, explaining_os_errors, first_line
from ds_toolkit.utils.cache_folder import cache_folder

# Pillow reads others too, but hands some of those to other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm")
# Pillow's own bound, past which it suspects a decompression bomb.
MOST_PIXELS = 89_478_485
_noted: ContextVar[dict[str, str] | None] = ContextVar("noted", default=None)


class RowImage(TypedDict):
    """An image in a row."""

    # Empty for a made-up one.
    path: str
    # The file's size and time of change, and the checksum of its bytes.
    stamp: str
    checksum: int
    # As the processor gets it.
    width: int
    height: int
    # Its tokens among the row's.
    start: int
    end: int
    # The numbers that the vision tower is given for it.
    values: int


COLUMN = pyarrow.list_(
    pyarrow.struct(
        {name: pyarrow.string() if kind is str else pyarrow.int64() for name, kind in RowImage.__annotations__.items()}
    )
)


def made_up(width: int, height: int) -> RowImage:
    return RowImage(path="", stamp="", checksum=0, width=width, height=height, start=0, end=0, values=0)


def moved(images: list[RowImage], by: int) -> list[RowImage]:
    """The images of a sequence that now starts so many tokens later."""
    return [each | {"start": each["start"] + by, "end": each["end"] + by} for each in images]


def within(images: list[RowImage], start: int, end: int) -> list[RowImage]:
    """The images among these tokens of a row, counted from the first of them."""
    return moved([each for each in images if start <= each["start"] and each["end"] <= end], -start)


@contextmanager
def noting_files() -> Iterator[dict[str, str]]:
    """Collect the stamp of each file that is `inspected` in the block, by its path, whether or not it is of use."""
    token = _noted.set(stamps := dict[str, str]())
    try:
        yield stamps
    finally:
        _noted.reset(token)


def inspected(path: str, max_pixels: int | None) -> RowImage:
    """Decode an image whole, to find what is wrong with it before any training."""
    stamp = _stamp(path)
    if (noted := _noted.get()) is not None:
        # A missing file may come back with its accents stored either way.
        spellings = [] if stamp else [unicodedata.normalize(form, path) for form in ("NFC", "NFD")]
        noted |= {each: _stamp(each) for each in spellings} | {path: stamp}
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
    # Pillow's decoders raise the last two for damaged files.
    except (OSError, ValueError, SyntaxError) as error:
        raise BadRowError(f"the image {path} cannot be read ({first_line(error)}). Replace it") from None
    scale = min(1.0, ((max_pixels or width * height) / (width * height)) ** 0.5)
    size = made_up(max(1, int(width * scale)), max(1, int(height * scale)))
    return size | {"path": path, "stamp": stamp, "checksum": signed_checksum(data)}


def pixels_of(image: RowImage) -> Image.Image:
    """The image as the processor gets it."""
    size, path = (image["width"], image["height"]), image["path"]
    if not path:
        return Image.linear_gradient("L").resize(size).convert("RGB")
    remedy = "Restore it, and resume."
    with explaining_os_errors(f"Cannot read the image {path}", remedy):
        data = Path(path).read_bytes()
    if signed_checksum(data) != image["checksum"]:
        raise UserError(f"The image {path} has changed since the run began. {remedy}")
    return _decoded(data).resize(size, Image.Resampling.BICUBIC)


def require_unchanged(images: Iterable[RowImage]) -> None:
    """Raise now what `pixels_of` would, reading only the files that have been touched."""
    for image in images:
        if _stamp(image["path"]) != image["stamp"]:
            pixels_of(image)


def _decoded(data: bytes) -> Image.Image:
    """An image upright and in RGB, with white behind what is transparent."""
    image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
    if image.width * image.height > MOST_PIXELS:
        raise Image.DecompressionBombError
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        # Sixteen bits of grey, which `convert` would clip.
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _stamp(path: str) -> str:
    """What changes when a file does. It is empty for one that is not there."""
    try:
        facts = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}"


def stored(data: bytes) -> str:
    """The path of a file with an image that came as bytes. A table gives no quick way back to one of its rows."""
    name = xxhash.xxh3_128_hexdigest(data)
    path = cache_folder("images") / name[:2] / name
    if not (path.exists() and path.read_bytes() == data):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Several workers may meet the same image.
        (partial := path.with_suffix(f".{os.getpid()}")).write_bytes(data)
        partial.replace(path)
    return str(path)


def are_unchanged(table: Path, left_out: Mapping[str, str]) -> bool:
    """Whether the images in a cached table of rows, and those that it left out, are still the files that they were."""
    for batch in pyarrow.ipc.open_stream(pyarrow.memory_map(str(table))):
        chunk = batch["images"]
        paths, stamps = (chunk.values.field(name).to_pylist() for name in ("path", "stamp"))
        if not all(_stamp(path) == stamp for path, stamp in zip(paths, stamps, strict=True)):
            return False
    return all(_stamp(path) == stamp for path, stamp in left_out.items())
