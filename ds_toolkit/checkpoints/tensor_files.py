"""Write safetensors files one tensor at a time, and sync them to disk.

The safetensors library is not used for writing, because it needs all tensors in memory at once.
"""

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

_DTYPE_CODES = {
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
# The most elements that are copied to the host, or cast, at once.
_CHUNK_ELEMENTS = 2**22


class TensorSpec(NamedTuple):
    """A tensor's shape and dtype."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_tensors(path: Path, specs: Mapping[str, TensorSpec], tensors: Iterable[Tensor]) -> dict[str, int | str]:
    """Write a safetensors file one tensor at a time, and return the file's size and checksum.

    `tensors` must come in the order of `specs`. Each tensor is cast to the dtype that `specs` gives for it.
    """
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    size = 0
    for name, spec in specs.items():
        start, size = size, size + spec.nbytes
        header[name] = {"dtype": _DTYPE_CODES[spec.dtype], "shape": spec.shape, "data_offsets": [start, size]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    digest = xxhash.xxh3_128()
    with path.open("wb") as file:

        def write(data: bytes | memoryview) -> None:
            file.write(data)
            digest.update(data)

        write(len(text).to_bytes(8, "little") + text)
        for spec, tensor in zip(specs.values(), tensors, strict=True):
            assert tuple(tensor.shape) == spec.shape
            for chunk in byte_chunks(tensor, spec.dtype):
                write(chunk)
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": 8 + len(text) + size, "xxh3_128": digest.hexdigest()}


def write_tensor_dict(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, int | str]:
    """Write tensors that are already in memory as a safetensors file, and return the file's size and checksum."""
    # Write the widest dtypes first, so that every tensor is aligned in the file.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))
    return write_tensors(path, {name: TensorSpec.of(tensor) for name, tensor in ordered.items()}, ordered.values())


def byte_chunks(tensor: Tensor, dtype: torch.dtype) -> Iterator[memoryview]:
    """Yield the bytes of a tensor cast to `dtype`, one chunk at a time."""
    for chunk in tensor.detach().reshape(-1).split(_CHUNK_ELEMENTS):
        # A tensor of one element counts as contiguous with any stride, but `view` needs a stride of 1.
        flat = chunk.to("cpu", dtype).contiguous().as_strided(chunk.shape, (1,))
        yield flat.view(torch.uint8).numpy().data


def fingerprint(path: Path) -> dict[str, int | str]:
    """Return a file's size and checksum, in the form in which checkpoint.json lists them."""
    return {"bytes": path.stat().st_size, "xxh3_128": checksum(path)}


def sync(*paths: Path) -> None:
    """Flush these files or folders to the disk with `fsync`.

    Call this before renaming a finished folder. Otherwise, after a power cut, the folder could have its final name
    while its files have lost their content.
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
