"""Read a saved model back as transformers or peft would, and check that the files hold the intended weights.

Tensors are compared by checksum and one at a time, so no second copy of the model is needed.
"""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ds_toolkit.checkpoints.tensor_files import byte_chunks
from ds_toolkit.compat.transformers.stored_weights import as_peft_loads, as_transformers_loads
from ds_toolkit.errors import ToolkitError, first_line
from ds_toolkit.models.inspect.meta_model import traceable_meta_model
from ds_toolkit.models.stored import sentence
from ds_toolkit.utils.out_of_memory import is_out_of_memory


class WrongWeightsError(ToolkitError):
    """Raised when saved files do not match the model's weights.

    The message says only what differs. The code that catches the error adds what the user should do.
    """


class Digest(NamedTuple):
    """A tensor's shape, dtype and checksum, by which tensors are compared."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    checksum: str

    @classmethod
    def of(cls, tensor: Tensor, dtype: torch.dtype | None = None) -> "Digest":
        """Return a tensor's shape, dtype and checksum, after casting the tensor to `dtype` if that is given."""
        dtype, checksum = dtype or tensor.dtype, xxhash.xxh3_128()
        for chunk in byte_chunks(tensor, dtype):
            checksum.update(chunk)
        return cls(tuple(tensor.shape), dtype, checksum.hexdigest())


def require_model(folder: Path, model: Any, expected: Mapping[str, Digest], is_stock: bool = True) -> None:
    """Raise `WrongWeightsError` unless `from_pretrained` would load the `expected` tensors from the folder.

    A tied tensor must load under each of its names.

    By default, the check builds a meta model from the saved config, so that a wrong config is detected too. Pass
    `is_stock=False` for a custom model, which may have layers that its config does not describe. The check then uses
    `model` itself.
    """
    with _reading():
        if is_stock:
            with torch.random.fork_rng(devices=[]):
                model = traceable_meta_model(type(model), type(model.config).from_pretrained(folder))
        found = {name: Digest.of(tensor) for name, tensor in as_transformers_loads(model, model_readers(folder))}
        model_tensors = model.state_dict(keep_vars=True)
        _require_equal(_with_tied(found, model_tensors) | _head_digests(folder, expected), expected)
    for name in expected.keys() & model_tensors.keys():
        if (shape := tuple(model_tensors[name].shape)) != expected[name].shape:
            raise WrongWeightsError(f"{name} has the shape {expected[name].shape}, and config.json gives it {shape}")


def require_adapter(folder: Path, files: Mapping[str, Path], model: Any, expected: Mapping[str, Digest]) -> None:
    """Raise `WrongWeightsError` unless peft would load the `expected` tensors from the saved adapters.

    `files` maps each adapter's name to its weights file.
    """
    with _reading():
        found = {name: Digest.of(tensor) for name, tensor in adapter_weights(files, model, expected).items()}
        _require_equal(_with_tied(found, model.state_dict(keep_vars=True)) | _head_digests(folder, expected), expected)


def require_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Raise `WrongWeightsError` unless the safetensors file at `path` holds `tensors`, a module's state dict.

    Tensors that share storage need to be in the file under only one of their names.
    """
    with _reading():
        found = {name: Digest.of(read()) for name, read in _readers([path]).items()}
    stored = {tensors[name].untyped_storage().data_ptr() for name in found.keys() & tensors.keys()}
    names = [name for name in tensors if name in found or tensors[name].untyped_storage().data_ptr() not in stored]
    _require_equal(found, {name: Digest.of(tensors[name]) for name in names})


def adapter_weights(files: Mapping[str, Path], model: Any, names: Collection[str]) -> dict[str, Tensor]:
    """Read the tensors called `names` from the adapters' weights files, and return them by name.

    `names` are keys of the model's state dict. A name that no file has is left out. `files` maps each adapter's name to
    its weights file.
    """
    found: dict[str, Tensor] = {}
    for adapter, path in files.items():
        stored = as_peft_loads(model, load_file(path), adapter)
        for name in filterfalse(sentence.is_in_head, names):
            # peft does not rename the buffers of another pipeline stage's layers, so also try the file's key.
            if (tensor := stored.get(name, stored.get(key_in_adapter(name, adapter)))) is not None:
                found[name] = tensor
    return found


def key_in_adapter(name: str, adapter: str) -> str:
    """Convert a name in the model's state dict to its key in an adapter's file.

    peft saves a trained copy of a base layer under the base layer's name, so `modules_to_save.ADAPTER` is removed.
    """
    return name.replace(f".modules_to_save.{adapter}.", ".")


def model_readers(folder: Path) -> dict[str, Callable[[], Tensor]]:
    """Return a dict from each key in a saved model's safetensors files to a function that reads that key's tensor.

    Only the files that `from_pretrained` would open are included.
    """
    if (folder / SAFE_WEIGHTS_NAME).exists():
        return _readers([folder / SAFE_WEIGHTS_NAME])
    files = json.loads((folder / SAFE_WEIGHTS_INDEX_NAME).read_text())["weight_map"].values()
    return _readers(folder / name for name in sorted(set(files)))


def _readers(paths: Iterable[Path]) -> dict[str, Callable[[], Tensor]]:
    readers: dict[str, Callable[[], Tensor]] = {}
    for path in paths:
        with safe_open(path, "pt") as file:
            readers |= {key: partial(_read, path, key) for key in file.keys()}  # noqa: SIM118 (not a dict)
    return readers


def _read(path: Path, key: str) -> Tensor:
    # Reopen the file each time: pages read from a memory-mapped file count as the process's memory until it is closed.
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(key)
    return tensor


def _with_tied(found: dict[str, Digest], model_tensors: Mapping[str, Tensor]) -> dict[str, Digest]:
    """Return `found`, a dict from tensor names to checksums, with entries added for the names of tied tensors.

    For example, an output head that is tied to the embeddings gets the same entry as the embeddings.
    """
    by_tensor = {model_tensors[name]: digest for name, digest in found.items() if name in model_tensors}
    return {name: by_tensor[tensor] for name, tensor in model_tensors.items() if tensor in by_tensor} | found


def _head_digests(folder: Path, names: Iterable[str]) -> dict[str, Digest]:
    """Read the saved weights of the layers that sentence-transformers adds after the encoder, and return their digests.

    These layers are stored in separate files. A digest is a tensor's shape, dtype and checksum.
    """
    found = {}
    for name in filter(sentence.is_in_head, names):
        ((path, (key,)),) = sentence.head_files(folder, {name: torch.empty(0)}).items()
        found[name] = Digest.of(_read(path, key))
    return found


def _require_equal(found: Mapping[str, Digest], expected: Mapping[str, Digest]) -> None:
    for name, digest in expected.items():
        if name not in found:
            raise WrongWeightsError(f"{name} is missing from the files")
        if found[name].shape != digest.shape:
            raise WrongWeightsError(f"{name} was written with the shape {found[name].shape} instead of {digest.shape}")
        if found[name].dtype != digest.dtype:
            raise WrongWeightsError(f"{name} was written as {found[name].dtype} instead of {digest.dtype}")
        if found[name] != digest:
            raise WrongWeightsError(f"{name} was written with other values")


@contextmanager
def _reading() -> Iterator[None]:
    """Turn a library's failure to load the saved files into a `WrongWeightsError`.

    For example, loading fails if the weights of one expert are missing from a mixture-of-experts layer.
    """
    try:
        yield
    except (FileNotFoundError, SafetensorError, KeyError, ValueError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise WrongWeightsError(f"the files do not load ({type(error).__name__}: {first_line(error)})") from error
