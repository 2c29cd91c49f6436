"""Turning a checkpoint, a run or an adapter into a plain model, in one process."""

import logging
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoConfig

from ds_toolkit.checkpoints.finished import stored_record
from ds_toolkit.checkpoints.folders import open_whole
from ds_toolkit.checkpoints.local_paths import remove_local_paths
from ds_toolkit.checkpoints.model.merging import share_after_rounding, without_adapter
from ds_toolkit.checkpoints.model.model_files import (
    ADAPTER_CONFIG,
    CONFIG,
    describe_model,
    staging,
    unpack,
    write_weights,
)
from ds_toolkit.checkpoints.model.read_back import WrongWeightsError
from ds_toolkit.checkpoints.output_folder import CHOOSE_ANOTHER
from ds_toolkit.checkpoints.store import Checkpoint, is_checkpoint, partial_path
from ds_toolkit.checkpoints.tensor_files import Outline, sync
from ds_toolkit.config.settings import Settings
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import ToolkitError, UserError, explaining_os_errors
from ds_toolkit.models import four_bit
from ds_toolkit.models.inspect.meta_model import meta_model
from ds_toolkit.models.load.build import DTYPES, build_model, is_adapter
from ds_toolkit.models.load.lora import adapts_tied_weights
from ds_toolkit.models.source import ModelSource, loading, open_model
from ds_toolkit.models.stored.files import find_file
from ds_toolkit.models.stored.sentence import MODULES
from ds_toolkit.tokenize.prompt_format import save_as_served
from ds_toolkit.utils import hardware

logger = logging.getLogger(__name__)

# Of an adapter's change, once its merged weights are rounded.
_LEAST_SHARE_LEFT = 0.9
# What sentence-transformers keeps beside a model without layers of its own, such as a cross-encoder: its prompts too.
_WRAPPER_FILES = (MODULES, "sentence_bert_config.json", "config_sentence_transformers.json")


def export(
    name: str,
    output_dir: Path,
    precision: str | None,
    trust_remote_code: bool,
    base: str | None = None,
    write_card: Callable[[Path], None] = lambda _: None,
) -> None:
    """Write a plain model, and check it.

    `base` says whether a QLoRA adapter goes into the "dequantized" or the "original" one. `write_card` gets the folder
    with the finished model, before that has its name.
    """
    if output_dir.exists() and (not output_dir.is_dir() or any(output_dir.iterdir())):
        raise UserError(f"{output_dir} exists and is not an empty folder. Choose another --output_dir.")
    dtype = DTYPES[precision] if precision else None
    folder = output_dir.resolve()
    with explaining_os_errors(f"Cannot write {output_dir}", CHOOSE_ANOTHER), staging(partial_path(folder)) as staged:
        try:
            _write_model(name, staged, dtype, trust_remote_code, base)
        except WrongWeightsError as error:
            raise ToolkitError(
                f"Nothing was exported, since {error}. {name} is unchanged. Check the disk, and if it is sound, please "
                "report this fault."
            ) from error
        remove_local_paths(staged)
        write_card(staged)
        sync(*staged.rglob("*"), staged)
        staged.replace(folder)


def _write_model(name: str, folder: Path, dtype: torch.dtype | None, trust_remote_code: bool, base: str | None) -> None:
    if not is_checkpoint(name):
        _export_model(name, name, folder, dtype, trust_remote_code, base)
    elif (Path(name) / ADAPTER_CONFIG).exists():
        with tempfile.TemporaryDirectory() as adapter:
            unpack_checkpoint(name, Path(adapter), trust_remote_code)
            _export_model(name, adapter, folder, dtype, trust_remote_code, base)
    else:
        _refuse_dequantised(name, base)
        unpack_checkpoint(name, folder, trust_remote_code, dtype)
        # An earlier release's checkpoint has its prompt format in no template.
        settings = Settings(model_name_or_path=str(folder), trust_remote_code=trust_remote_code)
        if (tokenizer := open_model(settings).tokenizer) is not None:
            save_as_served(tokenizer, folder)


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
    if source.adapter and _precision_of_run(name) == "fp32":
        # Rounding the merged weights would change answers that its run gave.
        dtype = dtype or torch.float32
    if source.quantisation:
        dtype = dtype or (torch.float16 if stored == torch.float16 else torch.bfloat16)
        source = _with_base(source, base)
    else:
        _refuse_dequantised(name, base)
    # A GPU's kernel rounds a few weights to other 4 bits than the CPU's, and a run takes the GPU where there is one.
    device = next(iter(hardware.visible_gpus()), hardware.CPU)
    model: Any = build_model(source, settings, engine_keeps_masters=False, as_stored=True, device=device)
    dtype = dtype or _type_that_keeps_adapter(model, stored or torch.float32)
    dequantise = four_bit.restore_lazily(model)
    unmerged: dict[nn.Module, list[Any]] = {}
    if is_adapter(model):
        if source.config.is_encoder_decoder and adapts_tied_weights(model):
            raise UserError(
                f"{name} adapts embeddings that several layers share, and cannot be merged. Use it as it is."
            )
        model, unmerged = without_adapter(model)
    describe_model(folder, model, source)
    _copy_prompting_files(source, folder)
    first_names: dict[Tensor, str] = {}
    names = {name: first_names.setdefault(each, name) for name, each in model.state_dict(keep_vars=True).items()}
    by_name = {name: tensor for tensor, name in first_names.items()}

    def read(name: str) -> Tensor:
        layer = model.get_submodule(name.rpartition(".")[0])
        dequantise(layer)
        for adapter in unmerged.pop(layer, []):
            # In fp32, to be rounded once.
            adapter.float().merge()
        tensor: Tensor = by_name[name].data
        by_name[name].data = tensor.new_empty(0)
        return tensor

    outlines = {name: Outline.of(tensor) for name, tensor in by_name.items()}
    write_weights(folder, model, outlines, read, dtype, {name: first for name, first in names.items() if name != first})
    if unmerged:
        paths = {module: path for path, module in model.named_modules()}
        layer = next(iter(unmerged))
        raise WrongWeightsError(f"the adapter of {paths.get(layer, type(layer).__name__)} was not merged")


def _precision_of_run(name: str) -> str | None:
    """The precision in which a checkpoint or a run's folder was trained, if the toolkit wrote it."""
    if is_checkpoint(name):
        return str(Checkpoint(Path(name)).state["written_by"]["precision"])
    return stored_record(Path(name)).get("precision")


def _type_that_keeps_adapter(model: Any, stored: torch.dtype) -> torch.dtype:
    """The base's type, unless that would round away a part of what the adapter has learnt."""
    if stored == torch.float32 or not is_adapter(model):
        return stored
    if (share := share_after_rounding(model, stored)) >= _LEAST_SHARE_LEFT:
        return stored
    name = str(stored).removeprefix("torch.")
    logger.info(
        f"The model is written in float32, since {name} would round away {1 - share:.0%} of the adapter's change. "
        "Serve it in float32 too, or serve the adapter beside its base."
    )
    return torch.float32


def _copy_prompting_files(source: ModelSource, folder: Path) -> None:
    """Copy the files that say how the model is prompted, where neither the model nor its tokenizer writes them."""
    stored_at = str(source.adapter or source.weights)
    names = [*_WRAPPER_FILES] if not source.sentence else []
    if not (folder / "chat_template.jinja").exists():
        # Older processors keep their template apart from the tokenizer's.
        names.append("chat_template.json")
    for name in names:
        if not (folder / name).exists() and (path := find_file(stored_at, name)):
            shutil.copyfile(path, folder / name)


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
