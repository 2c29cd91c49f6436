"""Build the model to train. With the same seed, it starts from the same weights under every strategy."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from torch import nn
from transformers import GenerationConfig, PreTrainedModel, set_seed

from ds_toolkit.compat.deepspeed.zero3 import full_shape, gathered
from ds_toolkit.compat.peft import require_peft_for_experts
from ds_toolkit.config.settings import Settings
from ds_toolkit.errors import UserError
from ds_toolkit.models.expert_shards import ExpertShard, with_placeholders
from ds_toolkit.models.experts import recompute_derived_experts
from ds_toolkit.models.heads import Head
from ds_toolkit.models.inspect.meta_model import meta_model
from ds_toolkit.models.inspect.vision import frozen_parts, parameters_in
from ds_toolkit.models.load.lora import active_layer, add_lora, note_coverage
from ds_toolkit.models.load.weights import load
from ds_toolkit.models.quantisation import quantise_meta_model
from ds_toolkit.models.source import ModelSource, loading
from ds_toolkit.models.stored.adapter_base import base_revision
from ds_toolkit.models.stored.adapter_state import brings_head, inherit, read_adapter
from ds_toolkit.models.stored.files import find_file
from ds_toolkit.models.stored.sentence import SentenceHead, attach
from ds_toolkit.utils import hardware
from ds_toolkit.utils.notices import notify
from ds_toolkit.utils.text import first_few

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Model = PreTrainedModel | PeftModel


def write_random_weights(source: ModelSource, settings: Settings, folder: Path) -> None:
    """Initialise a model with random weights, and save it to `folder`, from which the run then loads it.

    Loading from files gives every strategy the same weights. If ZeRO-3 initialised each shard separately, the weights
    would differ from those of other strategies.
    """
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
    device: torch.device = hardware.CPU,
    expert_shard: ExpertShard | None = None,
) -> Model:
    """Load the model, and prepare it for training.

    Under an active ZeRO-3 config, transformers shards each weight as it loads. A pipeline stage passes the paths of
    other stages' blocks as `absent_blocks`. Those blocks are not loaded, and stay on the meta device. With an
    `expert_shard`, only its experts are loaded, but an adapter on them is still whole.
    """
    assert source.weights
    has_adapter = bool(source.adapter or settings.lora_rank)
    # Trained weights need an fp32 master copy. DeepSpeed keeps its own. Otherwise the model itself stays in fp32 and
    # runs under autocast.
    low_precision = engine_keeps_masters or has_adapter or settings.do_train is False
    if turn_off_layerdrop(source.config):
        notify("LayerDrop is off for this run: ranks that skipped different layers would wait for each other.")
    dtype = "auto" if as_stored else DTYPES[settings.precision if low_precision else "fp32"]
    model, new_layers = load(source, settings, dtype, absent_blocks, device, expert_shard)
    if new_layers and source.head is not Head.NONE and not source.adapter:
        _require_trainable(model, new_layers, source, is_inference=settings.do_train is False or as_stored)
        notify(f"Starting from random weights in {first_few(new_layers, 4)}.")
    grew = _grow_embeddings(model, source.vocabulary)
    set_seed(settings.seed)
    return _prepare_for_training(model, source, settings, grew, new_layers, engine_keeps_masters, as_stored)


def _require_trainable(model: Any, new_layers: Sequence[str], source: ModelSource, is_inference: bool) -> None:
    """Refuse a model whose files lack weights that the run needs. `new_layers` lists the layers without weights.

    For inference, every layer needs weights. For training a language model, only the layers of its body need weights,
    so the head may be new. For training any other model, nothing is refused.
    """
    in_body = [name for name in new_layers if name.startswith(f"{model.base_model_prefix}.")]
    required = in_body if source.head.writes_text else []
    if lacking := new_layers if is_inference else required:
        raise UserError(
            f"{source.weights} has no weights for {first_few(lacking, 4)}, so the model would compute with random "
            "ones. Check that its files are complete, and that it was saved for this task."
        )


def build_meta_model(source: ModelSource, settings: Settings) -> Model:
    """Build the model to train, including its adapter, on the meta device. No weights are loaded."""
    config = copy.deepcopy(source.config)
    config.get_text_config().vocab_size = source.vocabulary
    # Flash attention cannot run on fake tensors. SDPA's fused kernels save the same activations, so use those.
    attention = "eager" if settings.attn_implementation == "eager" else None
    model = meta_model(
        source.auto_class, config, trust_remote_code=settings.trust_remote_code, attn_implementation=attention
    )
    if source.quantisation:
        quantise_meta_model(model, source.quantisation, DTYPES[settings.precision])
    # Drop the softmax loss's classifier: it needs two columns of texts, and a traced pass has only one.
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
    """Freeze weights as the flags ask, and add the model's adapter and sentence-transformers layers, if it has any.

    If `source.weights` is None, the adapter and the layers are built without reading their weights from files.
    """
    if settings.freeze_embeddings:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                module.requires_grad_(False)
    frozen_pattern = frozen_parts(model, settings)
    for parameter in parameters_in(model, frozen_pattern):
        parameter.requires_grad_(False)
    embeddings = token_parameters(model)
    trains_in_fp32 = not engine_keeps_masters and settings.do_train is not False
    if source.adapter and not source.weights:
        adapter = PeftConfig.from_pretrained(source.adapter)
        adapter.inference_mode = False
        require_peft_for_experts(model)
        with with_placeholders(model, linear_layers=not getattr(adapter, "use_dora", False)):
            model = get_peft_model(model, adapter)
    elif source.adapter:
        if source.head.has_labels and new_layers and not brings_head(source.adapter, new_layers[-1]):
            # Refuse this adapter, because the new head would keep its random weights and would never be saved.
            raise UserError(
                f"{source.adapter} is an adapter without a classifier's head. `ds-toolkit export` it, and train that."
            )
        if as_stored:
            # Upcast the embeddings, because an adapter that added tokens holds the full embeddings, possibly in higher
            # precision than the base.
            _upcast(embeddings)
        # Placeholders are safe for DoRA too: the magnitudes that peft computes from them are overwritten from the
        # adapter's file.
        with (
            loading("adapter", source.adapter),
            gathered(embeddings, write=True),
            with_placeholders(model, True),
        ):
            require_peft_for_experts(model)
            options: dict[str, Any] = {"autocast_adapter_dtype": not engine_keeps_masters, "torch_device": "cpu"}
            model = PeftModel.from_pretrained(model, source.adapter, is_trainable=True, **options)
            if source.head.writes_text and find_file(source.adapter, "generation_config.json"):
                # The adapter's generation config has the end tokens that the adapter was trained with.
                base_model(model).generation_config = GenerationConfig.from_pretrained(source.adapter)
            if trains_in_fp32 and _upcast_trained(model):
                # peft loaded the fully trained layers in the base's dtype, which rounded them. Load them again.
                model.load_adapter(source.adapter, model.active_adapter, is_trainable=True, **options)
    elif settings.lora_rank:
        model = add_lora(model, settings, source.head, not engine_keeps_masters, new_layers, frozen_pattern)
        if source.weights:
            note_coverage(model, settings)
    if is_adapter(model) and source.weights and settings.do_train:
        model.active_peft_config.revision = base_revision(source.weights, source.revision)
    if source.sentence:
        set_seed(settings.seed)
        stored = source.weights and (source.adapter or source.weights)
        with loading("model", stored or ""):
            head = SentenceHead.load(source.sentence, source.config, stored)
        attach(base_model(model), head.to(model.dtype if engine_keeps_masters else torch.float32))
    adapter_weights = read_adapter(model, source.adapter) if source.adapter and source.weights else {}
    recompute_derived_experts(model)
    if is_adapter(model) and (settings.add_tokens or grew):
        # Train the embeddings, or the model could never learn the new tokens.
        for parameter in token_parameters(model):
            parameter.requires_grad_(True)
        if not engine_keeps_masters:
            _upcast(token_parameters(model))
    if is_adapter(model) and trains_in_fp32:
        _upcast_trained(model)
    if adapter_weights and settings.do_train:
        inherit(model, adapter_weights)
    return cast(Model, model)


def _upcast_trained(model: nn.Module) -> bool:
    """Cast all trained parameters to fp32, and return whether any of them had another dtype.

    This is needed because peft casts only its LoRA matrices.
    """
    coarse = [weight for weight in model.parameters() if weight.requires_grad and weight.dtype != torch.float32]
    _upcast(coarse)
    return bool(coarse)


def _upcast(parameters: Sequence[nn.Parameter]) -> None:
    for parameter in parameters:
        parameter.data = parameter.data.float()


def token_parameters(model: Any) -> list[nn.Parameter]:
    """Return the parameters of the input and output embeddings. A tied parameter is listed once."""
    layers = map(active_layer, (model.get_input_embeddings(), model.get_output_embeddings()))
    return list(dict.fromkeys(parameter for layer in layers if layer is not None for parameter in layer.parameters()))


def turn_off_layerdrop(config: Any) -> bool:
    """Set the config's LayerDrop rates to 0, and return whether any was on."""
    names = [name for name, value in config.to_dict().items() if name.endswith("layerdrop") and value]
    for name in names:
        setattr(config, name, 0.0)
    return bool(names)


def _grow_embeddings(model: Any, vocabulary: int) -> bool:
    """Add embeddings for new tokens, and return whether there were any.

    New rows start at the mean of the old rows, because transformers' random rows would differ under ZeRO-3 and by
    device.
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
    """Return the transformers model, without any peft wrapper."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def is_adapter(model: nn.Module) -> bool:
    return isinstance(model, PeftModel)
