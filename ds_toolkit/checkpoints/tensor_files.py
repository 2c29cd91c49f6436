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
from ds_toolkit.utils.urls import Location, read_range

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
Chunk = bytes | memoryview
# A file's size and checksum, in the form in which checkpoint.json lists them.
Fingerprint = dict[str, int | str]


class FileData(NamedTuple):
    """The content of a file that is yet to be written. `chunks` may be an iterator, and can then be read only once."""

    size: int
    chunks: Iterable[Chunk]

    @classmethod
    def of(cls, content: Chunk) -> "FileData":
        return cls(len(content), [content])

    def recording(self, fingerprint: Fingerprint) -> "FileData":
        """Return the same content. Reading it to its end fills in `fingerprint`."""

        def chunks() -> Iterator[Chunk]:
            digest = xxhash.xxh3_128()
            for chunk in self.chunks:
                digest.update(chunk)
                yield chunk
            fingerprint.update(bytes=self.size, xxh3_128=digest.hexdigest())

        return FileData(self.size, chunks())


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


def as_safetensors(specs: Mapping[str, TensorSpec], tensors: Iterable[Tensor]) -> FileData:
    """Return the content of a safetensors file. The tensors are read only as the result's chunks are.

    `tensors` must come in the order of `specs`. Each tensor is cast to the dtype that `specs` gives for it.
    """
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    size = 0
    for name, spec in specs.items():
        start, size = size, size + spec.nbytes
        header[name] = {"dtype": _DTYPE_CODES[spec.dtype], "shape": spec.shape, "data_offsets": [start, size]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    def chunks() -> Iterator[Chunk]:
        yield len(text).to_bytes(8, "little") + text
        for spec, tensor in zip(specs.values(), tensors, strict=True):
            assert tuple(tensor.shape) == spec.shape
            yield from byte_chunks(tensor, spec.dtype)

    return FileData(8 + len(text) + size, chunks())


def dict_as_safetensors(tensors: Mapping[str, Tensor]) -> FileData:
    # Write the widest dtypes first, so that every tensor is aligned in the file.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))
    return as_safetensors({name: TensorSpec.of(tensor) for name, tensor in ordered.items()}, ordered.values())


def write_file(path: Path, data: FileData) -> Fingerprint:
    """Write a file and sync it to disk. Return its size and checksum."""
    with path.open("wb") as file:
        file.writelines(data.recording(written := Fingerprint()).chunks)
        file.flush()
        os.fsync(file.fileno())
    return written


def write_tensor_dict(path: Path, tensors: Mapping[str, Tensor]) -> None:
    write_file(path, dict_as_safetensors(tensors))


def read_header(path: Location) -> dict[str, tuple[TensorSpec, int]]:
    """Return each tensor's shape and dtype in a safetensors file, and the offset in the file at which it starts."""
    end = 8 + int.from_bytes(read_range(path, 0, 8), "little")
    dtypes = {code: dtype for dtype, code in _DTYPE_CODES.items()}
    return {
        name: (TensorSpec(tuple(entry["shape"]), dtypes[entry["dtype"]]), end + entry["data_offsets"][0])
        for name, entry in json.loads(read_range(path, 8, end)).items()
        if name != "__metadata__"
    }


def byte_chunks(tensor: Tensor, dtype: torch.dtype) -> Iterator[memoryview]:
    """Yield the bytes of a tensor cast to `dtype`, one chunk at a time."""
    for chunk in tensor.detach().reshape(-1).split(_CHUNK_ELEMENTS):
        # A tensor of one element counts as contiguous with any stride, but `view` needs a stride of 1.
        flat = chunk.to("cpu", dtype).contiguous().as_strided(chunk.shape, (1,))
        yield flat.view(torch.uint8).numpy().data


def fingerprint(path: Location) -> Fingerprint:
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
