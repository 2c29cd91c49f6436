"""Turning a checkpoint, a run or an adapter into a plain model, in one process."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import AutoConfig

from ds_toolkit.checkpoints.folders import open_whole
from ds_toolkit.checkpoints.model_files import ADAPTER_CONFIG, CONFIG, describe_model, staging, unpack, write_weights
from ds_toolkit.checkpoints.output_folder import CHOOSE_ANOTHER
from ds_toolkit.checkpoints.store import is_checkpoint, partial_path
from ds_toolkit.checkpoints.tensor_files import Outline, sync
from ds_toolkit.config.settings import Settings
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError, explaining_os_errors
from ds_toolkit.models import four_bit
from ds_toolkit.models.build import DTYPES, build_model, is_adapter
from ds_toolkit.models.lora import active_layer, adapts_tied_weights
from ds_toolkit.models.meta_model import meta_model
from ds_toolkit.models.source import ModelSource, loading, open_model
from ds_toolkit.utils import hardware

logger = logging.getLogger(__name__)


def export(
    name: str, output_dir: Path, precision: str | None, trust_remote_code: bool, base: str | None = None
) -> None:
    """Write a plain model. `base` says whether a QLoRA adapter goes into the "dequantized" or the "original" one."""
    if output_dir.exists() and (not output_dir.is_dir() or any(output_dir.iterdir())):
        raise UserError(f"{output_dir} exists and is not an empty folder. Choose another --output_dir.")
    dtype = DTYPES[precision] if precision else None
    folder = output_dir.resolve()
    with explaining_os_errors(f"Cannot write {output_dir}", CHOOSE_ANOTHER), staging(partial_path(folder)) as staged:
        if not is_checkpoint(name):
            _export_model(name, name, staged, dtype, trust_remote_code, base)
        elif (Path(name) / ADAPTER_CONFIG).exists():
            with tempfile.TemporaryDirectory() as adapter:
                unpack_checkpoint(name, Path(adapter), trust_remote_code)
                _export_model(name, adapter, staged, dtype, trust_remote_code, base)
        else:
            _refuse_dequantised(name, base)
            unpack_checkpoint(name, staged, trust_remote_code, dtype)
        sync(*staged.rglob("*"), staged)
        staged.replace(folder)


def unpack_checkpoint(name: str, folder: Path, trust_remote_code: bool, dtype: torch.dtype | None = None) -> None:
    checkpoint = open_whole(Path(name), World(hardware.CPU))
    if CONFIG not in checkpoint.files:
        raise UserError(f"{name} is of a module that is not a Hugging Face model. Resume its `fit`, and `save` that.")
    source = open_model(Settings(model_name_or_path=name, trust_remote_code=trust_remote_code), with_tokenizer=False)
    with loading("model", name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        model = meta_model(source.auto_class, config, trust_remote_code=trust_remote_code)
    if (checkpoint.path / ADAPTER_CONFIG).exists():
        adapter = PeftConfig.from_pretrained(name)
        # peft takes the base's name from the model.
        model.name_or_path = adapter.base_model_name_or_path
        model = get_peft_model(model, adapter, low_cpu_mem_usage=True)
    unpack(checkpoint, model, folder, dtype)


def _export_model(
    name: str, stored_at: str, folder: Path, dtype: torch.dtype | None, trust_remote_code: bool, base: str | None
) -> None:
    """Write a model or a merged adapter. `name` is for messages, since a checkpoint is read from a temporary folder.

    Weights that are loaded in the type that they are stored in stay mapped from their file, and take no memory.
    """
    settings = Settings(model_name_or_path=stored_at, trust_remote_code=trust_remote_code)
    source = open_model(settings)
    stored: Any = source.config.dtype
    if source.quantisation:
        dtype = dtype or (torch.float16 if stored == torch.float16 else torch.bfloat16)
        source = _with_base(source, base)
    else:
        _refuse_dequantised(name, base)
    dtype = dtype or stored or torch.float32
    # A GPU's kernel rounds a few weights to other 4 bits than the CPU's, and a run takes the GPU where there is one.
    device = next(iter(hardware.visible_gpus()), hardware.CPU)
    model: Any = build_model(source, settings, engine_keeps_masters=False, as_stored=True, device=device)
    dequantise = four_bit.restore_lazily(model)
    merge: Callable[[nn.Module], None] = lambda _: None  # noqa: E731
    if is_adapter(model):
        if source.config.is_encoder_decoder and adapts_tied_weights(model):
            raise UserError(
                f"{name} adapts embeddings that several layers share, and cannot be merged. Use it as it is."
            )
        model, merge = _merging_lazily(model)
    describe_model(folder, model, source)
    tensors = {id(tensor): (name, tensor) for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    by_name = dict(reversed(tensors.values()))

    def read(name: str) -> Tensor:
        layer = model.get_submodule(name.rpartition(".")[0])
        dequantise(layer)
        merge(layer)
        tensor: Tensor = by_name[name].data
        by_name[name].data = tensor.new_empty(0)
        return tensor

    write_weights(folder, model, {name: Outline.of(tensor) for name, tensor in by_name.items()}, read, dtype)


def _refuse_dequantised(name: str, base: str | None) -> None:
    """Refuse the dequantised base for a model that never was in 4 bits. The original one is what it has anyway."""
    if base == "dequantized":
        raise UserError(f"{name} was not trained on a base in 4 bits. Drop --base.")


def _with_base(source: ModelSource, base: str | None) -> ModelSource:
    """Choose the base of a model in 4 bits, and say which it is."""
    assert source.quantisation
    if base != "original":
        other = " For the original one, add --base original." * (not source.quantisation.stored)
        logger.info(f"The base is the dequantised one, which is what the model computes with in 4 bits.{other}")
        return source
    if source.quantisation.stored:
        raise UserError(f"{source.weights} is stored in 4 bits, and has no original weights. Drop --base.")
    logger.info(
        "The base is the original one. The adapter was trained on its 4-bit form, so results will differ a little."
    )
    return replace(source, quantisation=None)


def _merging_lazily(model: Any) -> tuple[Any, Callable[[nn.Module], None]]:
    """The base model, and a function that merges the adapter into one of its layers: in fp32, to be rounded once."""
    was_tied = bool(
        model.get_output_embeddings() and model.all_tied_weights_keys and not model.config.is_encoder_decoder
    )
    adapters: dict[nn.Module, list[Any]] = defaultdict(list)
    for module in model.modules():
        if isinstance(module, BaseTunerLayer):
            adapters[module.get_base_layer()].append(module)
    if adapts_tied_weights(model):
        # Merged into one matrix, the embeddings' change would reach the head too, and the head's the embeddings.
        outer = model.get_output_embeddings()
        head: Any = outer.get_base_layer() if isinstance(outer, BaseTunerLayer) else outer
        head.weight = nn.Parameter(head.weight.detach().clone())

    def merge(layer: nn.Module) -> None:
        for adapter in adapters.pop(layer, []):
            adapter.float().merge()

    for module in model.modules():
        if isinstance(module, ModulesToSaveWrapper):
            # Unloading would put the untrained layer back, such as a classifier's random head.
            module.original_module = active_layer(module)
    plain = model.unload()
    head = plain.get_output_embeddings()
    # They also part where the adapter trains a copy of either.
    if was_tied and head.weight is not plain.get_input_embeddings().weight:
        plain.config.tie_word_embeddings = plain.config.get_text_config().tie_word_embeddings = False
    return plain, merge
