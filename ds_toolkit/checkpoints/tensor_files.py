"""Writing safetensors files a tensor at a time, and durably. The library's writer wants all tensors at once."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from ds_toolkit.utils.files import checksum

_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.bool: "BOOL",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}
# As much as is ever copied to the host, or converted, at once.
_CHUNK_ELEMENTS = 2**22


class Outline(NamedTuple):
    """A tensor's shape and type."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Outline":
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_tensors(path: Path, outlines: Mapping[str, Outline], tensors: Iterable[Tensor]) -> dict[str, int | str]:
    """Write a safetensors file.

    `tensors` come in the outlines' order, and are cast to their types. Returns the file's `fingerprint`.
    """
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    size = 0
    for name, outline in outlines.items():
        offsets = [size, size := size + outline.nbytes]
        header[name] = {"dtype": _CODES[outline.dtype], "shape": outline.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    digest = xxhash.xxh3_128()
    with path.open("wb") as file:

        def write(data: bytes | memoryview) -> None:
            file.write(data)
            digest.update(data)

        write(len(text).to_bytes(8, "little") + text)
        for outline, tensor in zip(outlines.values(), tensors, strict=True):
            assert tuple(tensor.shape) == outline.shape
            for chunk in byte_chunks(tensor, outline.dtype):
                write(chunk)
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": 8 + len(text) + size, "xxh3_128": digest.hexdigest()}


def byte_chunks(tensor: Tensor, dtype: torch.dtype) -> Iterator[memoryview]:
    """The bytes of a tensor in this type, a part at a time."""
    for chunk in tensor.detach().reshape(-1).split(_CHUNK_ELEMENTS):
        # A single element counts as contiguous at any stride, but its bytes can be viewed only at 1.
        flat = chunk.to("cpu", dtype).contiguous().as_strided(chunk.shape, (1,))
        yield flat.view(torch.uint8).numpy().data


def fingerprint(path: Path) -> dict[str, int | str]:
    return {"bytes": path.stat().st_size, "xxh3_128": checksum(path)}


def sync(*paths: Path) -> None:
    """Flush files, or the names in folders, to the disk.

    Otherwise a rename could outlive a power cut while they do not.
    """
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            # Some network filesystems cannot sync a folder.
            if not path.is_dir():
                raise
        finally:
            os.close(descriptor)
