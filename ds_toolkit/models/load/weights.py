"""Load a transformers model's weights: in full, sharded by ZeRO-3, quantised, or only one rank's blocks or experts.

Layers that the model's files lack, such as a classifier's head, are initialised from the seed.
"""

import copy
import re
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import transformers
from torch import nn
from transformers import set_seed

from ds_toolkit.compat.deepspeed.pipeline import without_blocks
from ds_toolkit.compat.deepspeed.zero3 import builds_in_shards, full_shape, gathered, is_sharded, sharder
from ds_toolkit.compat.deepspeed.zero3_startup import loading_with_one_exchange
from ds_toolkit.compat.startup import without_load_report
from ds_toolkit.compat.transformers.fp32_modules import catching_rounded_values
from ds_toolkit.compat.transformers.loading import (
    always_save_every_weight,
    drop_conversions,
    forget_quantiser,
    one_weight_at_a_time,
    selecting_values,
    sparing_sharded_layers,
)
from ds_toolkit.config.settings import Settings
from ds_toolkit.errors import UserError, require_extra
from ds_toolkit.models import four_bit
from ds_toolkit.models.expert_shards import ExpertLoader, ExpertShard
from ds_toolkit.models.heads import label_layer
from ds_toolkit.models.inspect.fp32_tensors import freeze_fp32_statistics, kept_in_fp32, remember_unrounded
from ds_toolkit.models.inspect.meta_model import meta_model
from ds_toolkit.models.quantisation import Quantiser
from ds_toolkit.models.source import ModelSource, loading
from ds_toolkit.models.stored.adapter_state import brings_head


def load(
    source: ModelSource,
    settings: Settings,
    dtype: Any,
    absent_blocks: Sequence[str],
    device: torch.device,
    expert_shard: ExpertShard | None = None,
) -> tuple[Any, list[str]]:
    """Return the loaded model and the paths of its newly initialised layers. Weights are quantised on `device`."""
    options: dict[str, Any] = {"trust_remote_code": settings.trust_remote_code}
    _require_attention(settings.attn_implementation)
    adapter = source.adapter if source.head.has_labels else None
    rounds_all = builds_in_shards() and dtype in (torch.bfloat16, torch.float16)
    # Building a meta model also imports a composite model's submodels. That must happen first, because ZeRO-3 strips
    # the decorators off classes that are defined while it builds a model.
    needs_meta_model = absent_blocks or source.replaces_head or adapter or source.config.sub_configs or rounds_all
    meta = meta_model(source.auto_class, source.config, **options) if needs_meta_model else None
    loader = without_blocks(type(meta), list(absent_blocks)) if absent_blocks else source.auto_class
    # An adapter that has no head was trained with the base's head, so that head must load.
    hides_head = source.replaces_head or (adapter and meta is not None and brings_head(adapter, label_layer(meta)))
    head = label_layer(meta) if meta is not None and hides_head else None
    if head:
        # Skip the stored head, which may have another size. `key_mapping` is for ZeRO-3's loader, and
        # `ignore_mismatched_sizes` is for the ordinary loader.
        options |= {"key_mapping": {rf"^{re.escape(head)}\.": "replaced."}, "ignore_mismatched_sizes": True}
    # A text-only class that loads a multimodal checkpoint needs the text config.
    is_text_side = absent_blocks and meta is not None and type(meta.config) is not type(source.config)
    config = source.config.get_text_config() if is_text_side else source.config
    if source.stored_quantisation:
        config, options = copy.deepcopy(config), options | {"device_map": {"": "cpu"}}
        config.quantization_config = source.stored_quantisation
    quantiser = None
    if source.quantisation:
        require_extra("bitsandbytes", "bitsandbytes", "A base in 4 bits")
        quantiser = Quantiser(source.quantisation, None if dtype == "auto" else dtype, device)
    fp32_names = kept_in_fp32(meta, dtype) if rounds_all else set()
    is_quantising = bool(source.quantisation and source.quantisation.on_loading)
    experts = ExpertLoader(expert_shard, is_quantising) if expert_shard else None
    is_stepwise = quantiser or source.stored_quantisation or experts
    catching = catching_rounded_values(fp32_names) if fp32_names else nullcontext(dict[str, torch.Tensor]())
    set_seed(settings.seed)
    with (
        loading("model", str(source.weights)),
        # Tasks that do not generate leave out the stored head on purpose, so hide the report of unused weights.
        nullcontext() if source.head.writes_text else without_load_report(),
        selecting_values(experts.is_elsewhere, experts.select) if experts else nullcontext(),
        _stepwise(source, quantiser, experts, dtype, fp32_names) if is_stepwise else nullcontext(),
        loading_with_one_exchange() if builds_in_shards() and not is_stepwise else nullcontext(),
        sparing_sharded_layers(),
        catching as unrounded,
    ):
        model, report = loader.from_pretrained(
            source.weights,
            revision=source.revision,
            config=config,
            dtype=dtype,
            attn_implementation=settings.attn_implementation,
            output_loading_info=True,
            # If a GPU is present, transformers would otherwise download kernels from the hub and run them.
            use_kernels=False,
            **options,
        )
    if is_stepwise and builds_in_shards():
        # DeepSpeed does not move the buffers of a model that is already sharded.
        for buffer in model.buffers():
            buffer.data = buffer.data.to(device)
    prefix = "" if model.base_model is model else model.base_model_prefix
    if all(name in report["missing_keys"] for name, _ in model.base_model.named_parameters(prefix=prefix)):
        raise UserError(f"{source.weights} has none of a {type(model).__name__}'s weights. Check the model and --task.")
    if unfit := sorted(name for name, *_ in report["mismatched_keys"] if not name.startswith(f"{head}.")):
        raise UserError(f"{source.weights} has {unfit[0]} in another shape than its config says. Check the model.")
    for name, values in unrounded.items():
        remember_unrounded(model.get_parameter(name), values)
    replaced = [f"{head}.weight"] if head else []
    new_layers = _draw_missing_layers(model, {*report["missing_keys"], *replaced}, settings.seed)
    if quantiser:
        quantiser.finish(model)
    if source.quantisation and source.quantisation.stored:
        forget_quantiser(model)
    if meta is not None and absent_blocks:
        model.__class__ = type(meta)
        for path in absent_blocks:
            model.set_submodule(path, meta.get_submodule(path).to(model.dtype))
    # Without ZeRO-3, transformers makes every loaded parameter trainable, even a fixed table of positions. Do the same
    # under ZeRO-3. Such a table may then change, so `always_save_every_weight` keeps transformers from omitting it.
    quantised = four_bit.stored_weights(model)
    for parameter in model.parameters():
        parameter.requires_grad |= (
            is_sharded(parameter) and parameter.is_floating_point() and parameter not in quantised
        )
    freeze_fp32_statistics(model)
    always_save_every_weight(model)
    if hides_head:
        # Saving would reverse the key mapping that skipped the head, as it reverses an architecture's own mappings.
        drop_conversions(model, lambda conversion: "replaced." in conversion.target_patterns)
    return model, new_layers


def _stepwise(
    source: ModelSource,
    quantiser: Quantiser | None,
    experts: ExpertLoader | None,
    dtype: Any,
    fp32_names: Collection[str],
) -> AbstractContextManager[None]:
    """Return a context in which `from_pretrained` finishes each weight before it reads the next weight.

    A weight is quantised if there is a `quantiser`. Under ZeRO-3, it is then sharded. If a parameter in `fp32_names` is
    cast to `dtype`, a copy of its original values is attached to it.
    """
    # The dtype may be a string, because saving a config converts it.
    stored = str(source.config.dtype or source.config.get_text_config().dtype or "float32")
    shard, stored_dtype = sharder(), getattr(torch, stored.removeprefix("torch."))

    def prepare(model: Any) -> None:
        if quantiser:
            quantiser.prepare(model, stored_dtype)
        if experts:
            experts.prepare(model)

    def receive(model: Any, name: str) -> None:
        expert_shard = experts.shard if experts and experts.holds_experts(name) else None
        is_quantised = quantiser and quantiser.receive(model, name, expert_shard)
        if isinstance(parameter := model.get_parameter_or_buffer(name), nn.Parameter):
            if experts:
                experts.finish(name, parameter)
            # transformers picks the dtype of a weight that it dequantises, but ZeRO-3 all-gathers a single dtype.
            if not is_quantised and dtype != "auto" and (shard or parameter.dtype != torch.float32):
                if name in fp32_names:
                    remember_unrounded(parameter, parameter.data)
                parameter.data = parameter.data.to(dtype)
            if shard:
                shard([parameter])

    return one_weight_at_a_time(prepare, receive)


def _require_attention(name: str | None) -> None:
    """Refuse an --attn_implementation that names a flash attention version which is not installed.

    Otherwise transformers would download that kernel from the hub.
    """
    flash = re.fullmatch(r"flash_attention_([234])", name or "")
    if flash and not getattr(transformers.utils, f"is_flash_attn_{flash[1]}_available")():
        raise UserError(
            f"--attn_implementation {name} needs a GPU and the flash-attn package. Drop the flag, since packed rows "
            "get torch's own flash kernel, or name a kernel of the hub to have it fetched."
        )


def _draw_missing_layers(model: Any, missing: Collection[str], seed: int) -> list[str]:
    """Initialise from `seed` the linear layers whose weights the model's files lack, and return those layers' paths.

    transformers' initial values are overwritten, because they depend on ZeRO-3, on the pipeline stage and on the
    precision.
    """
    loaded = {parameter for name, parameter in model.named_parameters(remove_duplicate=False) if name not in missing}
    linear = {path: layer for path, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    layers = {path: layer for path, layer in linear.items() if layer.weight not in loaded}
    config, generator = model.config.get_text_config(), torch.Generator().manual_seed(seed)
    spread = getattr(config, "initializer_range", None) or getattr(config, "init_std", None) or 0.02
    for layer in layers.values():
        weight = torch.normal(0.0, spread, full_shape(layer.weight), generator=generator)
        with gathered(layer.parameters(), write=True), torch.no_grad():
            layer.weight.copy_(weight)
            if layer.bias is not None:
                layer.bias.zero_()
    return list(layers)
