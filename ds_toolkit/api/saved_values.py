"""Write the weights for `Model.save`, and read the files back to check that they hold those weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import save_model
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ds_toolkit.api.bundle import ModelBundle
from ds_toolkit.checkpoints.local_paths import is_hub_name
from ds_toolkit.checkpoints.model import adapter_files, model_files, read_back
from ds_toolkit.compat.patching import patched
from ds_toolkit.compat.transformers.stored_weights import as_transformers_loads, saving_every_weight
from ds_toolkit.errors import ToolkitError
from ds_toolkit.models.inspect.fp32_tensors import name_without_adapter
from ds_toolkit.models.load.build import base_model, token_parameters
from ds_toolkit.models.stored import sentence
from ds_toolkit.models.stored.adapter_state import adapter_tensors
from ds_toolkit.utils.swapped_data import swapped_data


def save_weights(
    model: Any, bundle: ModelBundle, folder: Path, dtype: torch.dtype | None, masters: Mapping[str, Tensor]
) -> None:
    """Write the weights of the user's `model` to `folder`, and read the files back to check them.

    `dtype` is the dtype in which a full model is saved, or None if its tensors keep their dtypes. `masters` has the
    fp32 master weights of a half-precision adapter, by name.
    """
    network = bundle.network
    with saving_every_weight(network):
        _write(model, bundle, folder, dtype, masters)
    try:
        if not hasattr(network, "save_pretrained"):
            read_back.require_tensors(folder / SAFE_WEIGHTS_NAME, network.state_dict())
        elif bundle.has_adapter:
            _check_adapter(bundle, folder, masters)
        # Files written by another library or by a quantiser have an unknown layout, so they are not checked.
        elif isinstance(network, PreTrainedModel) and not getattr(network, "hf_quantizer", None):
            dtypes = _dtype_by_tensor(bundle, dtype) if dtype else {}
            expected = {
                name: read_back.Digest.of(tensor, dtypes.get(tensor)) for name, tensor in bundle.tensors().items()
            }
            is_stock = not bundle.loss and type(network).__module__.startswith("transformers")
            read_back.require_model(folder, network, expected, is_stock)
    except read_back.WrongWeightsError as error:
        raise ToolkitError(
            f"The model was not saved, since {error}. It is unchanged in memory: keep it with `torch.save`, and please "
            "report this fault."
        ) from error


def _write(
    model: Any, bundle: ModelBundle, folder: Path, dtype: torch.dtype | None, masters: Mapping[str, Tensor]
) -> None:
    """Write the weights in the same dtypes as `ds-toolkit train` does, without changing the model in memory."""
    if not hasattr(model, "save_pretrained"):
        save_model(model, str(folder / SAFE_WEIGHTS_NAME))
    elif bundle.has_adapter:
        with swapped_data(_adapter_in_fp32(bundle, masters)):
            model.save_pretrained(str(folder))
    elif dtype is None:
        model.save_pretrained(str(folder))
    else:
        dtypes = _dtype_by_tensor(bundle, dtype)
        copies = {tensor: tensor.detach().to("cpu", saved) for tensor, saved in dtypes.items() if tensor.dtype != saved}
        # `save_pretrained` overwrites `config.dtype` with the weights' dtype, so restore it afterwards.
        with swapped_data(copies), patched(bundle.network.config, "dtype", bundle.network.config.dtype):
            model.save_pretrained(str(folder))
        model_files.write_config_dtype(folder / model_files.CONFIG, dtype)


def _dtype_by_tensor(bundle: ModelBundle, dtype: torch.dtype) -> dict[Tensor, torch.dtype]:
    """Map each tensor of a full model to its dtype on disk: `dtype`, or fp32 where the architecture requires fp32."""
    tensors, dtypes = bundle.tensors(), dict[Tensor, torch.dtype]()
    for name, saved in model_files.saved_dtypes(bundle.network, tensors, dtype).items():
        dtypes.setdefault(tensors[name], saved)
    return dtypes


def _adapter_in_fp32(bundle: ModelBundle, masters: Mapping[str, Tensor]) -> dict[Tensor, Tensor]:
    """Map each trainable half-precision tensor of an adapter to the fp32 tensor to save in its place.

    Normally the optimizer's fp32 master weight from the last `fit` is saved. The half-precision tensor is cast to fp32
    instead if it has no master weight, or if the user has changed it after `fit`.
    """
    values: dict[Tensor, Tensor] = {}
    for name, tensor in bundle.tensors().items():
        if tensor.requires_grad and tensor.dtype != torch.float32 and tensor not in values:
            half, master = tensor.detach().cpu(), masters.get(name)
            values[tensor] = master if master is not None and torch.equal(master.to(half.dtype), half) else half.float()
    return values


def _check_adapter(bundle: ModelBundle, folder: Path, masters: Mapping[str, Tensor]) -> None:
    network = bundle.network
    if any(config.is_prompt_learning for config in network.peft_config.values()):
        # For a prompt-learning adapter, peft saves the computed prompt instead of the weights, so there is nothing to
        # check.
        return
    to_save, in_fp32 = adapter_tensors(network) | _changed_embeddings(network), _adapter_in_fp32(bundle, masters)
    files = adapter_files.files_of(folder, network)
    weights = {
        name: in_fp32.get(tensor, tensor)
        for name, tensor in bundle.tensors().items()
        # LoRA weights are also found by name, because an adapter that was loaded for inference is frozen.
        if tensor in to_save or sentence.is_in_head(name) or _is_lora_of(name, files)
    }
    adapter_files.complete_adapter(folder, network, weights)
    read_back.require_adapter(
        folder, files, network, {name: read_back.Digest.of(tensor) for name, tensor in weights.items()}
    )


def _is_lora_of(name: str, adapters: Mapping[str, Path]) -> bool:
    return ".lora_" in name and not adapters.keys().isdisjoint(name.split("."))


def _changed_embeddings(network: Any) -> set[Tensor]:
    """Return the embedding and output-head weights whose values differ from those in the base model's files.

    They can differ because an earlier adapter trained them, for example. They must then be saved with the adapter.
    """
    base = base_model(network)
    reads_tokens = isinstance(base, PreTrainedModel) and base.main_input_name == "input_ids"
    if not reads_tokens or not (folder := _stored_folder(base.name_or_path)):
        return set()
    tables = set(token_parameters(base))
    by_name = {name_without_adapter(name): weight for name, weight in base.named_parameters() if weight in tables}
    stored = as_transformers_loads(base, read_back.model_readers(folder), wanted_names=by_name)
    return {by_name[name] for name, tensor in stored if not torch.equal(tensor.to(by_name[name]), by_name[name])}


def _stored_folder(name: str) -> Path | None:
    """Return the local folder that has a model's safetensors files, or None."""
    for file in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME):
        if name and (Path(name) / file).is_file():
            return Path(name)
        if is_hub_name(name) and isinstance(cached := try_to_load_from_cache(name, file), str):
            return Path(cached).parent
    return None
