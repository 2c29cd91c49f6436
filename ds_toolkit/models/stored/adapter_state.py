"""Find the tensors to save with an adapter: the trained tensors, and frozen tensors from a loaded adapter."""

from itertools import filterfalse
from typing import Any, cast

import torch.distributed as dist
from peft import load_peft_weights
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from ds_toolkit.compat.transformers.stored_weights import as_peft_loads
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head
from ds_toolkit.models.stored.files import read_model_json
from ds_toolkit.models.stored.sentence import is_in_head

_INHERITED = "inherited_weights"


def adapter_tensors(model: nn.Module) -> set[Tensor]:
    """Return the tensors that can change while an adapter trains.

    These are the trained parameters, the buffers of fully trained layers, and the running statistics of norm layers.
    """
    tensors: set[Tensor] = {parameter for parameter in model.parameters() if parameter.requires_grad}
    for module in model.modules():
        if isinstance(module, ModulesToSaveWrapper):
            tensors.update(module.modules_to_save.buffers())
        elif getattr(module, "track_running_stats", False):
            tensors.update(module.buffers())
    return tensors


def brings_head(adapter: str, label_layer: str) -> bool:
    """Whether the adapter stores a copy of the classifier's last layer, whose path is `label_layer`."""
    config = read_model_json(adapter, "adapter_config.json")
    if config.get("task_type") in {head.peft_task_type for head in Head if head.has_labels}:
        return True
    return any(f"{name}." in f"{label_layer}." for name in config.get("modules_to_save") or ())


def read_adapter(model: Any, name: str) -> dict[str, Tensor]:
    """Return the tensors in an adapter's file, keyed by their names in the model.

    Refuse the adapter if its file lacks a tensor that the model trains. Otherwise peft would silently leave that tensor
    at its new, untrained values.
    """
    stored = as_peft_loads(model, load_peft_weights(name, device="cpu"), model.active_adapter)
    state = model.state_dict(keep_vars=True)
    if not model.active_peft_config.is_prompt_learning:
        loaded = {state[key] for key in stored.keys() & state.keys()}
        lacking = [key for key, tensor in state.items() if tensor.requires_grad and tensor not in loaded]
        # A sentence head's weights are in separate files.
        if key := next(filterfalse(is_in_head, lacking), None):
            raise UserError(
                f"The adapter {name} has no values for {key}. It is damaged, or was trained on another class of "
                "model. Merge it with the program that trained it, and give the merged model."
            )
    return {key: tensor for key, tensor in stored.items() if key in state}


def inherit(model: nn.Module, stored: dict[str, Tensor]) -> None:
    """Keep copies of a loaded adapter's frozen tensors, such as embeddings, so that they can be saved with it again.

    `stored` has the tensors of the adapter's file. The copies are taken from there, because the model's own tensors may
    have been rounded to half precision. Only rank 0 keeps the copies, because only rank 0 saves.
    """
    if not dist.is_initialized() or dist.get_rank() == 0:
        state, trained = model.state_dict(keep_vars=True), adapter_tensors(model)
        vars(model)[_INHERITED] = {
            name: tensor.clone() for name, tensor in stored.items() if state[name] not in trained
        }


def inherited_weights(model: nn.Module) -> dict[str, Tensor]:
    return cast(dict[str, Tensor], vars(model).get(_INHERITED, {}))
