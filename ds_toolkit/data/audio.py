"""Validates audio files before training, and decodes them when their batch is built.

A tokenised row stores the path of its clip, never the samples. libsndfile decodes, and soxr resamples.
"""

import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pyarrow
from numpy.typing import NDArray

from ds_toolkit.data.checksums import signed_checksum
from ds_toolkit.data.fields import BadRowError
from ds_toolkit.data.media import cached_file, recorded_stamp, stamp_of, unchanged_bytes
from ds_toolkit.errors import first_line

SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus")
# libsndfile reads what is left of a file that was cut off, and says so only in its log.
_SHORT_WAV = re.compile(r"data : (\d+) \(should be (\d+)\)")
_SHORT_OGG = "Junk after the last page"
# A program that writes a WAV file to a pipe cannot know its size, and declares at least this one.
_UNKNOWN_SIZE = 0x7FFF0000
# An MP3 file may end in an ID3v1 tag of this size.
_MP3_TAG_BYTES = 128
_LOWEST_RATE, _MOST_CHANNELS = 1000, 64


class Clip(TypedDict):
    """The audio file of a row."""

    path: str
    # `stamp` holds the file's size and modification times. `checksum` covers the file's bytes.
    stamp: str
    checksum: int
    seconds: float


COLUMN = pyarrow.list_(
    pyarrow.struct(
        {"path": pyarrow.string(), "stamp": pyarrow.string(), "checksum": pyarrow.int64(), "seconds": pyarrow.float64()}
    )
)


def inspect_clip(path: str, most_seconds: float) -> Clip:
    """Decode an audio file, so that a bad file is found before training, and return its `Clip`.

    A clip that is longer than `most_seconds` will not be used, so it is decoded only that far, and has no checksum.
    """
    import soundfile

    stamp = recorded_stamp(path)
    if not Path(path).is_file():
        raise BadRowError(f"there is no audio file {path}. Correct its path, or give --audio_folder")
    try:
        if not Path(path).stat().st_size:
            raise BadRowError(f"the audio file {path} is empty. Replace it")
        with open(path, "rb") as stream, soundfile.SoundFile(stream) as file:
            if file.samplerate < _LOWEST_RATE or file.channels > _MOST_CHANNELS:
                shape = f"{file.channels} channels at {file.samplerate} Hz"
                raise BadRowError(f"the audio file {path} claims to have {shape}. Replace it")
            most = int(most_seconds * file.samplerate)
            samples = file.read(min(file.frames, most + 1), dtype="float32")
            if len(samples) > most:
                return Clip(path=path, stamp=stamp, checksum=0, seconds=file.frames / file.samplerate)
            data = Path(path).read_bytes()
            if fault := _fault_in(file, samples, data, len(data) - stream.tell()):
                raise BadRowError(f"the audio file {path} {fault}. Replace it")
            return Clip(path=path, stamp=stamp, checksum=signed_checksum(data), seconds=len(samples) / file.samplerate)
    except (OSError, soundfile.LibsndfileError) as error:
        cause = first_line(error) if isinstance(error, OSError) else error.error_string.rstrip(".")
        raise BadRowError(
            f"the audio file {path} cannot be decoded ({cause}). Replace it, or convert it to WAV, FLAC, MP3 or Ogg"
        ) from None


def _fault_in(file: Any, samples: NDArray[np.float32], data: bytes, unread: int) -> str | None:
    """Say what is wrong with a file that gave these samples, or None. The decoder left `unread` of its bytes."""
    sizes = _SHORT_WAV.search(file.extra_info)
    # Without one of these headers, the length of an MP3 file is only an estimate.
    knows_length = file.format != "MP3" or b"Xing" in data or b"Info" in data
    if (
        (sizes and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE)
        or _SHORT_OGG in file.extra_info
        or (knows_length and len(samples) < file.frames - file.samplerate // 10)
    ):
        return "is cut off"
    # libsndfile stops at its estimate, which may be a fraction of the sound if the bitrate varies.
    if not knows_length and len(samples) == file.frames and unread > _MP3_TAG_BYTES:
        return "is an MP3 without a length header, of which only a part decodes, unlike a WAV or FLAC copy"
    if not len(samples):
        return "has no samples"
    return None if np.isfinite(samples).all() else "has samples that are not numbers"


def samples_of(clip: Clip, rate: int) -> NDArray[np.float32]:
    """Decode a row's clip to one channel at this sample rate. Raise `UserError` if its file has changed."""
    import soundfile
    import soxr

    samples, own_rate = soundfile.read(io.BytesIO(_bytes_of(clip)), dtype="float32", always_2d=True)
    mono = samples.mean(axis=1)
    return np.asarray(mono if own_rate == rate else soxr.resample(mono, own_rate, rate))


def _bytes_of(clip: Clip) -> bytes:
    return unchanged_bytes(clip["path"], clip["checksum"], "audio file")


def require_unchanged(clips: Iterable[Clip]) -> None:
    """Raise `UserError` if a clip's file is missing or changed. A file is read only if its stamp has changed."""
    for clip in clips:
        if clip["checksum"] and stamp_of(clip["path"]) != clip["stamp"]:
            _bytes_of(clip)


def cached_samples(array: Any, rate: Any) -> str:
    """Write samples that a row holds as numbers to a cache file, and return its path."""
    import soundfile

    try:
        samples = np.asarray(array, np.float32)
        # torchaudio and torchcodec put the channels first.
        samples = samples.T if samples.ndim == 2 and len(samples) < samples.shape[1] else samples
        # A WAV file of floats would record the time of writing, and so get another checksum each time.
        soundfile.write(stream := io.BytesIO(), samples, int(rate), format="AU", subtype="FLOAT")
    except (ValueError, TypeError, IndexError, OverflowError, soundfile.LibsndfileError):
        raise BadRowError('its audio needs an "array" of numbers and a "sampling_rate". Correct them') from None
    if np.abs(samples).max(initial=0) > 16:
        raise BadRowError("its audio has samples far outside -1 to 1. Divide 16-bit samples by 32,768")
    return cached_file(stream.getvalue(), "clip")
