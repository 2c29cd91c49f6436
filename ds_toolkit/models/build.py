"""Building the model to train. Given one seed, it starts from the same weights under every strategy."""

import copy
import logging
import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftConfig, PeftModel, get_peft_model
from torch import nn
from transformers import GenerationConfig, PreTrainedModel, set_seed

from ds_toolkit.compat.pipeline import without_blocks
from ds_toolkit.compat.startup import without_load_report
from ds_toolkit.compat.zero3 import full_shape, gathered
from ds_toolkit.config.settings import Settings
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head
from ds_toolkit.models.lora import add_lora, note_absent_targets
from ds_toolkit.models.meta_model import meta_model
from ds_toolkit.models.new_layers import draw_missing_layers, hiding, label_layer
from ds_toolkit.models.sentence import SentenceHead, attach, find_file
from ds_toolkit.models.source import ModelSource, loading
from ds_toolkit.utils.text import first_few

logger = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Model = PreTrainedModel | PeftModel


def write_random_weights(source: ModelSource, settings: Settings, folder: Path) -> None:
    """Draw the weights once, into a folder: built in shards, they would depend on the strategy."""
    set_seed(settings.seed)
    trusted = settings.trust_remote_code
    source.auto_class.from_config(source.config, dtype=torch.float32, trust_remote_code=trusted).save_pretrained(folder)


def build_model(
    source: ModelSource,
    settings: Settings,
    *,
    engine_keeps_masters: bool,
    absent_blocks: Sequence[str] = (),
    as_stored: bool = False,
) -> Model:
    """Load the model, and prepare it for training.

    Under an active ZeRO-3 config, transformers shards each weight as it loads. Absent blocks get meta weights.
    """
    assert source.weights
    has_adapter = bool(source.adapter or settings.lora_rank)
    # Trained weights need an fp32 copy. DeepSpeed keeps one itself; elsewhere the model is that copy, under autocast.
    low_precision = engine_keeps_masters or has_adapter or settings.do_train is False
    if turn_off_layerdrop(source.config):
        logger.info("LayerDrop is off for this run: ranks that skipped different layers would wait for each other.")
    dtype = "auto" if as_stored else DTYPES[settings.precision if low_precision else "fp32"]
    model, new_layers = _load(source, settings, dtype, absent_blocks)
    if new_layers and source.head is not Head.NONE and not source.adapter:
        logger.info(f"Starting from random weights in {first_few(new_layers, 4)}.")
    grew = _grow_embeddings(model, source.vocabulary)
    set_seed(settings.seed)
    return _prepare_for_training(model, source, settings, grew, new_layers, engine_keeps_masters, as_stored)


def build_meta_model(source: ModelSource, settings: Settings) -> Model:
    """Build what `build_model` does, with its parameters on the meta device."""
    config = copy.deepcopy(source.config)
    config.get_text_config().vocab_size = source.vocabulary
    # Flash attention keeps what SDPA's fused kernels do, and cannot run on fake tensors.
    options = {"attn_implementation": "eager" if settings.attn_implementation == "eager" else None}
    model = meta_model(source.auto_class, config, trust_remote_code=settings.trust_remote_code, **options)
    # A pass is traced through one column of texts, and the softmax loss's layer takes two.
    source = replace(source, weights=None, sentence=source.sentence and replace(source.sentence, classes=()))
    with torch.device("meta"):
        return _prepare_for_training(model, source, settings, grew=source.vocabulary > source.model_vocabulary)


def _prepare_for_training(
    model: Any,
    source: ModelSource,
    settings: Settings,
    grew: bool,
    new_layers: Sequence[str] = (),
    engine_keeps_masters: bool = False,
    as_stored: bool = False,
) -> Model:
    """Freeze weights, and add the adapter and the sentence head. Without `source.weights`, none of theirs are read."""
    if settings.freeze_embeddings:
        freeze_embeddings(model)
    embeddings = token_parameters(model)
    if source.adapter and not source.weights:
        adapter = PeftConfig.from_pretrained(source.adapter)
        adapter.inference_mode = False
        model = get_peft_model(model, adapter)
    elif source.adapter:
        # An adapter that added tokens carries whole embeddings, perhaps finer than the base's.
        for parameter in embeddings if as_stored else []:
            parameter.data = parameter.data.float()
        with loading("adapter", source.adapter), gathered(embeddings, write=True):
            options: dict[str, Any] = {"autocast_adapter_dtype": not engine_keeps_masters, "torch_device": "cpu"}
            model = PeftModel.from_pretrained(model, source.adapter, is_trainable=True, **options)
            if source.head.generates and find_file(source.adapter, "generation_config.json"):
                # It has the tokens at which the adapter was taught to stop.
                base_model(model).generation_config = GenerationConfig.from_pretrained(source.adapter)
    elif settings.lora_rank:
        model = add_lora(model, settings, source.head, not engine_keeps_masters, new_layers)
        if source.weights:
            note_absent_targets(model, settings)
    if source.sentence:
        set_seed(settings.seed)
        stored = source.weights and (source.adapter or source.weights)
        with loading("model", stored or ""):
            head = SentenceHead.load(source.sentence, source.config, stored)
        attach(base_model(model), head.to(model.dtype if engine_keeps_masters else torch.float32))
    if is_adapter(model) and (settings.add_tokens or grew):
        # Frozen, the new tokens would never come to mean anything.
        for parameter in embeddings:
            parameter.requires_grad_(True)
            if not engine_keeps_masters:
                parameter.data = parameter.data.float()
    built: Model = model
    return built


def _load(source: ModelSource, settings: Settings, dtype: Any, absent_blocks: Sequence[str]) -> tuple[Any, list[str]]:
    """The stock model, and the layers in it that are new."""
    options: dict[str, Any] = {"trust_remote_code": settings.trust_remote_code}
    _require_attention(settings.attn_implementation)
    hides_head = source.replaces_head or (source.head is Head.CLASSIFIER and bool(source.adapter))
    outline = meta_model(source.auto_class, source.config, **options) if absent_blocks or hides_head else None
    loader = without_blocks(type(outline), list(absent_blocks)) if absent_blocks else source.auto_class
    replaced = []
    if outline is not None and hides_head:
        options |= hiding(head := label_layer(outline))
        replaced = [f"{head}.weight"]
    set_seed(settings.seed)
    # These tasks take a model's body without its head, on purpose.
    quiet = nullcontext() if source.head.generates else without_load_report()
    with loading("model", str(source.weights)), quiet:
        model, report = loader.from_pretrained(
            source.weights,
            config=source.config,
            dtype=dtype,
            attn_implementation=settings.attn_implementation,
            output_loading_info=True,
            # Beside a GPU, transformers would fetch kernels from the hub and run them.
            use_kernels=False,
            **options,
        )
    if all(name in report["missing_keys"] for name, _ in model.base_model.named_parameters(prefix=_prefix(model))):
        raise UserError(f"{source.weights} has none of a {type(model).__name__}'s weights. Check the model and --task.")
    new_layers = draw_missing_layers(model, {*report["missing_keys"], *replaced}, settings.seed)
    if outline is not None and absent_blocks:
        model.__class__ = type(outline)
        for path in absent_blocks:
            model.set_submodule(path, outline.get_submodule(path).to(model.dtype))
    # Loading makes Marian's table of positions trainable, and saving would then leave it out.
    model._keys_to_ignore_on_save = None
    if hides_head:
        # Saving would undo the mapping, as it does an architecture's own.
        kept = [each for each in model._weight_conversions if "replaced." not in each.target_patterns]
        model._weight_conversions = kept
    return model, new_layers


def _require_attention(name: str | None) -> None:
    """Refuse a flash attention that is not installed.

    In place of a flash attention that is not installed, transformers would fetch one from the hub.
    """
    flash = re.fullmatch(r"flash_attention_([234])", name or "")
    if flash and not getattr(transformers.utils, f"is_flash_attn_{flash[1]}_available")():
        raise UserError(
            f"--attn_implementation {name} needs a GPU and the flash-attn package. Drop the flag, since packed rows "
            "get torch's own flash kernel, or name a kernel of the hub to have it fetched."
        )


def _prefix(model: Any) -> str:
    return "" if model.base_model is model else str(model.base_model_prefix)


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


def turn_off_layerdrop(config: Any) -> bool:
    names = [name for name, value in config.to_dict().items() if name.endswith("layerdrop") and value]
    for name in names:
        setattr(config, name, 0.0)
    return bool(names)


def _grow_embeddings(model: Any, vocabulary: int) -> bool:
    """Add embeddings for new tokens, and return whether there were any.

    New rows start at the mean of the old. transformers draws them, differently under ZeRO-3 and on each device.
    """
    known = full_shape(model.get_input_embeddings().weight)[0]
    if vocabulary <= known:
        return False
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    parameters = token_parameters(model)
    with gathered(parameters, write=True), torch.no_grad():
        for parameter in parameters:
            parameter[known:] = parameter[:known].mean(dim=0)
    return True


def base_model(model: nn.Module) -> Any:
    """The transformers model, from under any adapter's wrapper."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def is_adapter(model: nn.Module) -> bool:
    return isinstance(model, PeftModel)
