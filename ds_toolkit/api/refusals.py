"""Refuse the arguments and flags of `Model` that it cannot honour."""

from collections.abc import Collection
from typing import Any

from torch import nn

from ds_toolkit.config.exclusions import LORA_FLAGS, lone_flags
from ds_toolkit.config.facts import Fact
from ds_toolkit.config.groups import ModelSettings
from ds_toolkit.config.settings import Settings, flags_with
from ds_toolkit.errors import UserError

ADAPTER_FLAGS = ("use_peft", *LORA_FLAGS)


def require_model_object(model: Any, flags: dict[str, Any]) -> None:
    if not isinstance(model, nn.Module):
        raise UserError(f"The model is a {type(model).__name__}. Give a `torch.nn.Module`, or a model's name.")
    if getattr(model, "is_loaded_in_4bit", False) or flags.get("load_in_4bit"):
        raise UserError("`Model` quantises a model itself. Give the model's name, and `load_in_4bit=True`.")


def refuse_idle_flags(given: Collection[str], is_named: bool, has_loss: bool) -> None:
    """Refuse each flag that would have no effect on this kind of model."""
    for flag in given:
        if flag in ("model_name_or_path", "config_name"):
            raise UserError(f"`{flag}` names the model, as the first argument of `Model` does. Drop it.")
        if not is_named and hasattr(ModelSettings, flag) and (has_loss or flag not in ADAPTER_FLAGS):
            raise UserError(f"`{flag}` is about building a model, but this one is built. Apply it beforehand.")
        if flag in flags_with(Fact.PER_CALL):
            raise UserError(f"`{flag}` follows from the calls of `Model`. Drop it; see the arguments of `fit`.")
        if has_loss and flag in ("validation_split", "train_weights"):
            raise UserError(f"`{flag}` is for Hugging Face models without a `loss`. Drop it.")


def refuse_settings(settings: Settings, has_adapter: bool, has_loss: bool) -> None:
    """Refuse the flags whose values do not go with this model, or with training from Python."""
    if idle := lone_flags(settings).keys() & ADAPTER_FLAGS:
        raise UserError(f"`{min(idle)}` does nothing without `lora_rank`. Add that, or drop it.")
    if settings.auto_find_batch_size:
        raise UserError("`auto_find_batch_size` restarts ranks, which only `ds-toolkit train` can. Drop it.")
    if settings.loraplus_lr_ratio and not has_adapter:
        raise UserError("`loraplus_lr_ratio` does nothing without an adapter. Add `lora_rank`, or drop it.")
    if (settings.expert_parallel or 1) > 1 and has_loss:
        raise UserError("`expert_parallel` is for Hugging Face models without a `loss`. Use strategy='zero3' alone.")
