"""Building the model to train. Given one seed, it starts from the same weights under every strategy."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import PreTrainedModel, set_seed

from ds_toolkit.compat.pipeline import without_blocks
from ds_toolkit.compat.zero3 import full_shape, gathered
from ds_toolkit.errors import UserError, first_line
from ds_toolkit.models.skeleton import skeleton
from ds_toolkit.models.source import ModelSource, loading
from ds_toolkit.settings import Settings

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Model = PreTrainedModel | PeftModel


def write_random_weights(source: ModelSource, auto_class: Any, settings: Settings) -> str:
    """Draw the weights once, into a temporary folder: built in shards, they would depend on the strategy."""
    set_seed(settings.seed)
    model = auto_class.from_config(source.config, dtype=torch.float32, trust_remote_code=settings.trust_remote_code)
    folder = tempfile.mkdtemp(prefix="ds_toolkit-random-")
    try:
        model.save_pretrained(folder)
    except BaseException:
        shutil.rmtree(folder)
        raise
    return folder


def build_model(
    source: ModelSource,
    auto_class: Any,
    settings: Settings,
    *,
    engine_keeps_masters: bool,
    notify: Callable[[str], None],
    absent_blocks: Sequence[str] = (),
    as_stored: bool = False,
) -> Model:
    """Under an active ZeRO-3 config, transformers shards each weight as it loads. Absent blocks get meta weights."""
    assert source.weights
    has_adapter = bool(source.adapter or settings.lora_rank)
    # Trained weights need an fp32 copy. DeepSpeed keeps one itself; elsewhere the model is that copy, under autocast.
    low_precision = engine_keeps_masters or has_adapter
    if _turn_off_layerdrop(source.config):
        notify("LayerDrop is off for this run: ranks that skipped different layers would wait for each other.")
    outline = (
        skeleton(auto_class, source.config, trust_remote_code=settings.trust_remote_code) if absent_blocks else None
    )
    loader = without_blocks(type(outline), list(absent_blocks)) if absent_blocks else auto_class
    set_seed(settings.seed)
    with loading("model", source.weights):
        model: Any = loader.from_pretrained(
            source.weights,
            config=source.config,
            dtype="auto" if as_stored else DTYPES[settings.precision if low_precision else "fp32"],
            attn_implementation=settings.attn_implementation,
            trust_remote_code=settings.trust_remote_code,
        )
    if outline is not None:
        model.__class__ = type(outline)
        for path in absent_blocks:
            model.set_submodule(path, outline.get_submodule(path).to(model.dtype))
    # Loading makes Marian's table of positions trainable, and saving would then leave it out.
    model._keys_to_ignore_on_save = None
    grew = _grow_embeddings(model, source.vocabulary)
    if settings.freeze_embeddings:
        freeze_embeddings(model)
    embeddings = token_parameters(model)
    set_seed(settings.seed)
    if source.adapter:
        # An adapter that added tokens carries whole embeddings, perhaps finer than the base's.
        for parameter in embeddings if as_stored else []:
            parameter.data = parameter.data.float()
        with loading("adapter", source.adapter), gathered(embeddings, write=True):
            model = PeftModel.from_pretrained(
                model,
                source.adapter,
                is_trainable=True,
                autocast_adapter_dtype=not engine_keeps_masters,
                torch_device="cpu",
            )
    elif settings.lora_rank:
        model = add_lora(model, settings, in_fp32=not engine_keeps_masters)
    if has_adapter and (settings.add_tokens or grew):
        # Frozen, the new tokens would never come to mean anything.
        for parameter in embeddings:
            parameter.requires_grad_(True)
            if not engine_keeps_masters:
                parameter.data = parameter.data.float()
    built: Model = model
    return built


def freeze_embeddings(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.requires_grad_(False)


def token_parameters(model: Any) -> list[nn.Parameter]:
    """The parameters with a row per token, each once."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return list(dict.fromkeys(parameter for layer in layers if layer is not None for parameter in layer.parameters()))


def count_parameters(model: nn.Module, trainable_only: bool = False) -> int:
    return sum(full_shape(p).numel() for p in model.parameters() if p.requires_grad or not trainable_only)


def _turn_off_layerdrop(config: Any) -> bool:
    names = [name for name, value in config.to_dict().items() if name.endswith("layerdrop") and value]
    for name in names:
        setattr(config, name, 0.0)
    return bool(names)


def _grow_embeddings(model: Any, vocabulary: int) -> bool:
    """New rows start at the mean of the old. transformers draws them, differently under ZeRO-3 and on each device."""
    known = full_shape(model.get_input_embeddings().weight)[0]
    if vocabulary <= known:
        return False
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    parameters = token_parameters(model)
    with gathered(parameters, write=True), torch.no_grad():
        for parameter in parameters:
            parameter[known:] = parameter[:known].mean(dim=0)
    return True


def add_lora(model: PreTrainedModel, settings: Settings, in_fp32: bool) -> Any:
    config = LoraConfig(
        task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=2 * settings.lora_rank if settings.lora_alpha is None else settings.lora_alpha,  # type: ignore[arg-type]
        lora_dropout=settings.lora_dropout,
        target_modules=settings.lora_target_modules or "all-linear",
    )
    try:
        return get_peft_model(model, config, autocast_adapter_dtype=in_fp32)
    except ValueError as error:
        raise UserError(f"Cannot add LoRA: {first_line(error)}. Check --lora_target_modules.") from error


def base_model(model: nn.Module) -> Any:
    """The transformers model, from under any adapter's wrapper."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def is_adapter(model: nn.Module) -> bool:
    return isinstance(model, PeftModel)
