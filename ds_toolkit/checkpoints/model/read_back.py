"""Reading a saved model back as its library would, to prove that it has the weights that were to be saved.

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


class WrongWeightsError(ToolkitError):
    """The files that were written are not the model. The message says how they differ, and callers add the remedy."""


class Digest(NamedTuple):
    """What is compared of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    checksum: str

    @classmethod
    def of(cls, tensor: Tensor, dtype: torch.dtype | None = None) -> "Digest":
        """The digest of a tensor as it is, or as it would be in `dtype`."""
        dtype, checksum = dtype or tensor.dtype, xxhash.xxh3_128()
        for chunk in byte_chunks(tensor, dtype):
            checksum.update(chunk)
        return cls(tuple(tensor.shape), dtype, checksum.hexdigest())


def require_model(folder: Path, model: Any, expected: Mapping[str, Digest], is_stock: bool = True) -> None:
    """Require that `from_pretrained` would give a model of this one's class these tensors, tied names included.

    A stock model is built anew from the saved config, which decides what is tied, and the shapes. Any other may have
    layers that its config knows nothing of.
    """
    with _reading():
        if is_stock:
            with torch.random.fork_rng(devices=[]):
                model = traceable_meta_model(type(model), type(model.config).from_pretrained(folder))
        found = {name: Digest.of(tensor) for name, tensor in as_transformers_loads(model, model_readers(folder))}
        places = model.state_dict(keep_vars=True)
        _require_equal(_with_tied(found, places) | _head_digests(folder, expected), expected)
    for name in expected.keys() & places.keys():
        if (shape := tuple(places[name].shape)) != expected[name].shape:
            raise WrongWeightsError(f"{name} has the shape {expected[name].shape}, and config.json gives it {shape}")


def require_adapter(folder: Path, files: Mapping[str, Path], model: Any, expected: Mapping[str, Digest]) -> None:
    """Require that peft would give the model these tensors. `files` has the file of each adapter, by its name."""
    with _reading():
        found = {name: Digest.of(tensor) for name, tensor in adapter_weights(files, model, expected).items()}
        _require_equal(_with_tied(found, model.state_dict(keep_vars=True)) | _head_digests(folder, expected), expected)


def require_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Require that a plain module's file has these tensors. Of those that share their memory, it has one."""
    with _reading():
        found = {name: Digest.of(read()) for name, read in _readers([path]).items()}
    stored = {tensors[name].untyped_storage().data_ptr() for name in found.keys() & tensors.keys()}
    names = [name for name in tensors if name in found or tensors[name].untyped_storage().data_ptr() not in stored]
    _require_equal(found, {name: Digest.of(tensors[name]) for name in names})


def adapter_weights(files: Mapping[str, Path], model: Any, names: Collection[str]) -> dict[str, Tensor]:
    """What these adapters' files hold for the model's tensors of these names."""
    found: dict[str, Tensor] = {}
    for adapter, path in files.items():
        stored = as_peft_loads(model, load_file(path), adapter)
        for name in filterfalse(sentence.is_in_head, names):
            # peft passes over the buffers of another stage's layers, which keep the key that they have in the file.
            if (tensor := stored.get(name, stored.get(key_in_adapter(name, adapter)))) is not None:
                found[name] = tensor
    return found


def key_in_adapter(name: str, adapter: str) -> str:
    """The key in an adapter's file of a tensor of the base model, or of the adapter's copy of one."""
    return name.replace(f".modules_to_save.{adapter}.", ".")


def model_readers(folder: Path) -> dict[str, Callable[[], Tensor]]:
    """For each key in the files that `from_pretrained` would open, a function that reads its tensor."""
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
    # Opened each time, since what has been read of a mapped file counts as the process's memory.
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(key)
    return tensor


def _with_tied(found: dict[str, Digest], places: Mapping[str, Tensor]) -> dict[str, Digest]:
    """Add the names that get their values by being tied to a stored tensor."""
    by_tensor = {places[name]: digest for name, digest in found.items() if name in places}
    return {name: by_tensor[tensor] for name, tensor in places.items() if tensor in by_tensor} | found


def _head_digests(folder: Path, names: Iterable[str]) -> dict[str, Digest]:
    """The digests of a sentence head's weights, which lie in files of their own."""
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
    """Report files that a library would fail on, such as those that lack one of a layer's experts."""
    try:
        yield
    except (FileNotFoundError, SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise WrongWeightsError(f"the files do not load ({type(error).__name__}: {first_line(error)})") from error
