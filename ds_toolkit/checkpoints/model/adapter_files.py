"""Write an adapter in peft's format, including every tensor in which the adapted model differs from its base."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import PeftModel
from peft.utils import SAFETENSORS_WEIGHTS_NAME as ADAPTER_WEIGHTS
from safetensors.torch import load, load_file
from torch import Tensor

from ds_toolkit.checkpoints.model.read_back import adapter_weights, key_in_adapter
from ds_toolkit.checkpoints.output_folder import ADAPTER_CONFIG
from ds_toolkit.checkpoints.store import Checkpoint
from ds_toolkit.checkpoints.tensor_files import write_tensor_dict
from ds_toolkit.compat.transformers.stored_weights import as_peft_loads
from ds_toolkit.models.stored import sentence
from ds_toolkit.models.stored.adapter_state import inherited_weights
from ds_toolkit.utils.files import replacing

_PEFT_PREFIX = "base_model.model."


def weights_of(checkpoint: Checkpoint, model: Any) -> dict[str, Tensor]:
    """Return the tensors to write to the adapter file of a LoRA checkpoint, by name.

    These are all trained tensors. A tied tensor appears under each of its names. If training started from an earlier
    adapter, any frozen tensors from that adapter's file are included too.
    """
    inherited = inherited_weights(model)
    if ADAPTER_WEIGHTS in checkpoint.files:
        # A checkpoint stores frozen tensors only in its adapter file. Read them from there, because `model` may be a
        # meta model without the earlier adapter's tensors.
        stored = as_peft_loads(model, load((checkpoint.path / ADAPTER_WEIGHTS).read_bytes()), model.active_adapter)
        inherited = {name: stored[name] for name in model.state_dict() if name in stored} | inherited
    trained = {name: checkpoint.read(name) for name in checkpoint.tensor_specs}
    return inherited | trained | {alias: trained[name] for alias, name in checkpoint.state["tied"].items()}


def write_adapter(folder: Path, model: Any, weights: Mapping[str, Tensor]) -> None:
    """Write `weights` to `folder` as the model's adapter, in peft's format.

    The layers that sentence-transformers adds after the encoder are left out, because they have separate files.
    """
    weights = {name: tensor for name, tensor in weights.items() if not sentence.is_in_head(name)}
    model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
    complete_adapter(folder, model, weights)
    # Copy the config's permissions, because safetensors ignores the umask and makes the weights readable only by their
    # owner.
    shutil.copymode(folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS)
    # Delete the model card that peft writes, because it is an empty template.
    (folder / "README.md").unlink(missing_ok=True)


def files_of(folder: Path, model: Any) -> dict[str, Path]:
    """Return a dict from each adapter's name to the weights file that `save_pretrained` wrote for it.

    The active adapter comes first.
    """
    if not isinstance(model, PeftModel):
        # The adapter was loaded through transformers, which saves only the active adapter.
        return {model.active_adapters()[0]: folder / ADAPTER_WEIGHTS}
    names = dict.fromkeys([*model.active_adapters, *model.peft_config])
    return {name: (folder if name == "default" else folder / name) / ADAPTER_WEIGHTS for name in names}


def complete_adapter(folder: Path, model: Any, weights: Mapping[str, Tensor]) -> None:
    """Rewrite a saved adapter's weights file, adding any tensors of `weights` that peft has left out.

    peft saves only the adapter's layers and sometimes the embeddings, but it can load any tensor of the base model from
    the file. DoRA's keys are also renamed, because transformers would skip them when it loads the adapter.
    """
    files = files_of(folder, model)
    adapter, path = next(iter(files.items()))
    saved = adapter_weights(files, model, weights)
    # Store a tied base weight under each of its names, because transformers loads each name separately. peft's own tied
    # tensors are stored once, since peft ties them again.
    missing = {name: tensor for name, tensor in weights.items() if name not in saved and not sentence.is_in_head(name)}
    peft_tensor_ids = {id(weights[name]) for name in saved if adapter in name.split(".")}
    added = {
        _PEFT_PREFIX + key_in_adapter(name, adapter).removeprefix(_PEFT_PREFIX): tensor
        for name, tensor in missing.items()
        if id(tensor) not in peft_tensor_ids
    }
    stored = load_file(path)
    # transformers skips DoRA's magnitude vectors under peft's key. With ".weight" appended, both libraries load them.
    tensors = {
        re.sub(r"(?<=\.lora_magnitude_vector)$", ".weight", key): tensor for key, tensor in (stored | added).items()
    }
    if tensors.keys() != stored.keys():
        with replacing(path) as partial:
            write_tensor_dict(partial, tensors)
