"""Writing an adapter as peft expects it, with every tensor in which the adapted model differs from its base."""

import re
import shutil
from collections.abc import Mapping
from itertools import filterfalse
from pathlib import Path
from typing import Any

from peft import PeftModel
from peft.utils import SAFETENSORS_WEIGHTS_NAME as ADAPTER_WEIGHTS
from safetensors.torch import load_file
from torch import Tensor

from ds_toolkit.checkpoints.model.read_back import adapter_weights, key_in_adapter
from ds_toolkit.checkpoints.store import Checkpoint
from ds_toolkit.checkpoints.tensor_files import Outline, write_tensors
from ds_toolkit.compat.transformers.stored_weights import as_peft_loads
from ds_toolkit.models.stored import sentence
from ds_toolkit.models.stored.adapter_state import inherited_weights
from ds_toolkit.utils.files import replacing

ADAPTER_CONFIG = "adapter_config.json"
_PEFT_PREFIX = "base_model.model."


def weights_of(checkpoint: Checkpoint, model: Any) -> dict[str, Tensor]:
    """A checkpoint's trained tensors under all their names, and those that came with an earlier adapter."""
    inherited = inherited_weights(model)
    if ADAPTER_WEIGHTS in checkpoint.files:
        # A checkpoint has frozen tensors only there, and `model` may be a meta model that has inherited nothing.
        stored = as_peft_loads(model, load_file(checkpoint.path / ADAPTER_WEIGHTS), model.active_adapter)
        inherited = {name: stored[name] for name in model.state_dict() if name in stored} | inherited
    trained = {name: checkpoint.read(name) for name in checkpoint.outlines}
    return inherited | trained | {alias: trained[name] for alias, name in checkpoint.state["tied"].items()}


def write_adapter(folder: Path, model: Any, weights: Mapping[str, Tensor]) -> None:
    """Write these weights as the model's adapter, beside its description. A sentence head has files of its own."""
    weights = {name: weights[name] for name in filterfalse(sentence.is_in_head, weights)}
    model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
    complete_adapter(folder, model, weights)
    # safetensors ignores the umask, and leaves weights that only their owner can read.
    shutil.copymode(folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS)
    # peft's model card is an empty form.
    (folder / "README.md").unlink(missing_ok=True)


def files_of(folder: Path, model: Any) -> dict[str, Path]:
    """The file of each adapter that saving this model has written, by the adapter's name. The active one is first."""
    if not isinstance(model, PeftModel):
        # transformers holds this adapter itself, and saves only the active one.
        return {model.active_adapters()[0]: folder / ADAPTER_WEIGHTS}
    names = dict.fromkeys([*model.active_adapters, *model.peft_config])
    return {name: (folder if name == "default" else folder / name) / ADAPTER_WEIGHTS for name in names}


def complete_adapter(folder: Path, model: Any, weights: Mapping[str, Tensor]) -> None:
    """Add to a saved adapter those of these weights that peft has left out, and make transformers load all of it.

    peft saves its own layers, and guesses whether embeddings belong with them. It loads any tensor of the base model.
    """
    files = files_of(folder, model)
    adapter, path = next(iter(files.items()))
    saved = adapter_weights(files, model, weights)
    # A tied weight of the base gets all its names, since transformers loads each on its own. peft ties its own again.
    missing = {name: tensor for name, tensor in weights.items() if name not in saved and not sentence.is_in_head(name)}
    of_peft = {id(weights[name]) for name in saved if adapter in name.split(".")}
    added = {
        _PEFT_PREFIX + key_in_adapter(name, adapter).removeprefix(_PEFT_PREFIX): tensor
        for name, tensor in missing.items()
        if id(tensor) not in of_peft
    }
    stored = load_file(path)
    # transformers passes over DoRA's magnitudes under the key that peft gives them. Both load them under this one.
    tensors = {re.sub(r"(?<=\.lora_magnitude_vector)$", ".weight", key): each for key, each in (stored | added).items()}
    if tensors.keys() != stored.keys():
        # Widest first, so that every tensor is aligned in the file.
        tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))
        with replacing(path) as partial:
            write_tensors(partial, {key: Outline.of(tensor) for key, tensor in tensors.items()}, tensors.values())
