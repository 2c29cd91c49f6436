"""Add a LoRA adapter to a model, and report which layers it leaves out."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from peft import LoraConfig, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ds_toolkit.compat.peft import require_peft_for_experts
from ds_toolkit.config.groups import ModelSettings
from ds_toolkit.errors import UserError, first_line
from ds_toolkit.models import four_bit
from ds_toolkit.models.census import census
from ds_toolkit.models.expert_shards import with_placeholders
from ds_toolkit.models.experts import expert_parameters, fused_experts, is_router
from ds_toolkit.models.heads import Head, label_layer
from ds_toolkit.utils.notices import notify

# peft refuses to adapt `out_proj` in these model types: their fused kernel reads the weight and would skip the adapter.
_MAMBA_TYPES = ("falcon_h1", "mamba", "mamba2", "falcon_mamba", "nemotron_h")


def add_lora(
    model: PreTrainedModel,
    settings: ModelSettings,
    head: Head,
    in_fp32: bool,
    new_layers: Sequence[str] = (),
    frozen_pattern: str | None = None,
) -> Any:
    """Wrap the model in a new LoRA adapter. Modules whose paths match `frozen_pattern` are not adapted.

    Two kinds of layer are trained in full: a classifier's head, and the `new_layers`, which have no weights in the base
    model's files.
    """
    whole = list(settings.lora_modules_to_save or ())
    _require_trainable(model, whole)
    if head.has_labels:
        top = label_layer(model).partition(".")[0]
        whole += [top, *(path for path in new_layers if path.partition(".")[0] != top)]
    elif head.writes_text:
        whole += new_layers
    config = LoraConfig(
        task_type=head.peft_task_type,
        modules_to_save=whole or None,
        r=settings.lora_rank,
        lora_alpha=2 * settings.lora_rank if settings.lora_alpha is None else settings.lora_alpha,  # type: ignore[arg-type]
        lora_dropout=settings.lora_dropout,
        target_parameters=settings.lora_target_parameters,
        use_dora=settings.use_dora,
        use_rslora=settings.use_rslora,
        target_modules=settings.lora_target_modules or _default_targets(model, settings),
        exclude_modules=frozen_pattern,
    )
    try:
        require_peft_for_experts(model)
        with with_placeholders(model, linear_layers=not settings.use_dora):
            adapted = get_peft_model(model, config, autocast_adapter_dtype=in_fp32)
    except ValueError as error:
        remedy = "Check --lora_target_modules."
        if "ParamWrapper" in str(error):
            remedy = "These targets name experts, which take neither --lora_dropout nor --use_dora. Drop one."
        raise UserError(f"Cannot add LoRA: {first_line(error)}. {remedy}") from error
    if model.config.is_encoder_decoder and adapts_tied_weights(adapted):
        raise UserError(
            "This model shares its embeddings among several layers, so an adapter on them could never be merged. "
            "Leave them and the head out of --lora_target_modules."
        )
    return adapted


def _default_targets(model: Any, settings: ModelSettings) -> Any:
    """Return LoRA's default `target_modules`: every linear layer that the model calls as a module, except the head.

    The result is peft's shorthand "all-linear" if that selects the right layers, and otherwise a list of paths.

    In some mixtures of experts, "all-linear" also selects the experts. That is wrong with LoRA dropout or DoRA, because
    the experts support neither. It is also wrong with --lora_target_parameters, which may name the experts already.
    """
    unfit = ("dt_proj", "out_proj") if model.config.model_type in _MAMBA_TYPES else ("dt_proj",)
    layers = {path: layer for path, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)}
    fit = [path for path, layer in layers.items() if path.rpartition(".")[2] not in unfit and not is_router(layer)]
    spares_experts = settings.lora_dropout or settings.use_dora or settings.lora_target_parameters
    if len(fit) == len(layers) and not (spares_experts and fused_experts(model)):
        return "all-linear"
    body = set(model.base_model.modules())
    return [path for path in fit if layers[path] in body]


def _require_trainable(model: Any, names: list[str]) -> None:
    """Check each entry of --lora_modules_to_save, the layers to train in full, and raise a `UserError` for a bad one.

    An entry must match a layer, because peft would silently ignore it otherwise. The layer must not be stored in 4
    bits. In an encoder-decoder, the layer must not share the embeddings' weight, because a trained copy could not be
    merged.
    """
    for name in names:
        modules = [module for path, module in model.named_modules() if path.endswith(name)]
        if not modules:
            raise UserError(f"No layer is called {name}. Correct it in --lora_modules_to_save.")
        if any(map(four_bit.stored_weights, modules)):
            raise UserError(
                f"{name} is stored in 4 bits, so it cannot be trained. Drop it from --lora_modules_to_save."
            )
        shared = model.get_input_embeddings().weight
        if model.config.is_encoder_decoder and any(
            weight is shared for module in modules for weight in module.parameters()
        ):
            raise UserError(
                f"This model shares {name} among several layers, so a copy of it could never be merged. Drop it from "
                "--lora_modules_to_save."
            )


def note_coverage(adapted: Any, settings: ModelSettings) -> None:
    """Warn the user if a new LoRA adapter may not do what the user expects.

    There are three warnings. A target matches no layer, which peft silently ignores if another target matches. The
    experts of a mixture of experts have no adapter. The adapter trains the embeddings and the output head separately,
    although the model ties them.
    """
    tuners = {path: module for path, module in adapted.named_modules() if isinstance(module, BaseTunerLayer)}
    paths = [
        f".{path.replace('.base_layer', '')}.{getattr(module, 'parameter_name', '')}".removesuffix(".")
        for path, module in tuners.items()
    ]
    experts = expert_parameters(adapted)
    has_experts = any(weight.requires_grad for weight in experts)
    # peft applies these targets to the fused tensors of a mixture of experts, so no layer has their names.
    fused = ("gate_proj", "up_proj", "w1", "w2", "w3", "gate") if has_experts else ()
    for flag in ("lora_target_modules", "lora_target_parameters"):
        names = [name for name in getattr(settings, flag) or () if name not in fused]
        if absent := [name for name in names if not any(path.endswith(f".{name}") for path in paths)]:
            notify(f"No layer is called {' or '.join(absent)}, so LoRA is on the other --{flag} only.")
    ends = (adapted.get_input_embeddings(), adapted.get_output_embeddings())
    is_tied = getattr(adapted.config, "tie_word_embeddings", False) and ends[1] is not None
    if is_tied and any(isinstance(layer, ModulesToSaveWrapper | BaseTunerLayer) for layer in ends):
        notify("The model ties its embeddings to its head. The adapter learns them apart, and `export` unties them.")
    if experts and not has_experts:
        counts, slots = census(adapted), fused_experts(adapted)
        names = sorted({f"{path.rpartition('.')[2]}.{slot}" for path in slots for slot in slots[path]})
        remedy = f"add --lora_target_parameters {' '.join(names)}" if names else "name them in --lora_target_modules"
        if names and (settings.lora_dropout or settings.use_dora):
            remedy += ", without --lora_dropout and --use_dora"
        notify(
            f"LoRA leaves out the experts, which are {counts.experts / counts.total:.0%} of the parameters. To adapt "
            f"them, {remedy}."
        )


def active_layer(layer: Any) -> Any:
    """For a layer in peft's `modules_to_save`, return the copy that peft trains. Return other layers unchanged."""
    return layer.modules_to_save[layer.active_adapters[0]] if isinstance(layer, ModulesToSaveWrapper) else layer


def adapts_tied_weights(adapted: Any) -> bool:
    """Whether an adapted layer shares its weight with a layer that does not get the same adapter."""
    uses = Counter(parameter for _, parameter in adapted.named_parameters(remove_duplicate=False))
    tuners = [module for module in adapted.modules() if isinstance(module, BaseTunerLayer)]
    # peft applies trainable tokens to every layer that is tied to the embeddings, so those uses do not count.
    uses.subtract(tuner.get_base_layer().weight for tuner in tuners if getattr(tuner, "tied_adapter", None))
    layers = (tuner.get_base_layer() for tuner in tuners)
    return any(uses[layer.weight] > 1 for layer in layers if hasattr(layer, "weight"))
