"""Export a checkpoint, a finished run or an adapter as a plain Hugging Face model, in one process."""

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
from ds_toolkit.checkpoints.folders import open_verified
from ds_toolkit.checkpoints.local_paths import remove_local_paths
from ds_toolkit.checkpoints.model.merging import fraction_after_rounding, unload_adapter
from ds_toolkit.checkpoints.model.model_files import unpack, write_model_metadata, write_weights
from ds_toolkit.checkpoints.model.read_back import WrongWeightsError
from ds_toolkit.checkpoints.output_folder import ADAPTER_CONFIG, CHOOSE_ANOTHER, CONFIG
from ds_toolkit.checkpoints.store import Checkpoint, is_checkpoint, partial_path, staging
from ds_toolkit.checkpoints.tensor_files import TensorSpec, sync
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
from ds_toolkit.utils.notices import notify

# A merged model keeps its base's dtype only if this fraction of the adapter's update survives the rounding.
_MIN_FRACTION_AFTER_ROUNDING = 0.9
# The files that sentence-transformers saves beside a model to which it adds no layers, such as a cross-encoder. They
# include the model's prompts.
_SENTENCE_TRANSFORMERS_FILES = (MODULES, "sentence_bert_config.json", "config_sentence_transformers.json")


def export(
    name: str,
    output_dir: Path,
    precision: str | None,
    trust_remote_code: bool,
    base: str | None = None,
    write_card: Callable[[Path], None] = lambda _: None,
) -> None:
    """Write the model `name` to `output_dir` as a plain model, and read the files back to check them.

    `base` says whether a QLoRA adapter is merged into the "dequantized" or the "original" base weights. `write_card` is
    called with the staging folder once the model is complete, before that folder is renamed to `output_dir`.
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
        # Checkpoints of earlier releases do not have the prompt format in their chat template, so add it.
        settings = Settings(model_name_or_path=str(folder), trust_remote_code=trust_remote_code)
        if (tokenizer := open_model(settings).tokenizer) is not None:
            save_as_served(tokenizer, folder)


def unpack_checkpoint(name: str, folder: Path, trust_remote_code: bool, dtype: torch.dtype | None = None) -> None:
    """Write the checkpoint `name` into `folder` as files that `from_pretrained` can load."""
    checkpoint = open_verified(Path(name), World(hardware.CPU))
    if CONFIG not in checkpoint.files:
        raise UserError(
            f"{name} is a checkpoint of a module that is not a Hugging Face model. Resume from it with `Model.fit`, "
            "and then call `Model.save`."
        )
    source = open_model(Settings(model_name_or_path=name, trust_remote_code=trust_remote_code), with_tokenizer=False)
    with loading("model", name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        model = meta_model(source.auto_class, config, trust_remote_code=trust_remote_code)
    if (checkpoint.path / ADAPTER_CONFIG).exists():
        adapter = PeftConfig.from_pretrained(name)
        # peft reads the base model's name from this attribute.
        model.name_or_path = adapter.base_model_name_or_path
        model = get_peft_model(model, adapter, low_cpu_mem_usage=True)
    unpack(checkpoint, model, folder, dtype)


def _export_model(
    name: str, location: str, folder: Path, dtype: torch.dtype | None, trust_remote_code: bool, base: str | None
) -> None:
    """Write the model at `location` into `folder`, merging its adapter if it has one.

    `name` is the user's name for the model. It differs from `location` for a checkpoint, which was unpacked into a
    temporary folder. Weights are loaded in their stored dtype, so they stay memory-mapped and take no memory.
    """
    settings = Settings(model_name_or_path=location, trust_remote_code=trust_remote_code)
    source = open_model(settings)
    stored: Any = source.config.dtype
    if source.adapter and _precision_of_run(name) == "fp32":
        # The adapter was trained in fp32, so default to fp32. Rounding the merged weights would change the model's
        # answers.
        dtype = dtype or torch.float32
    if source.quantisation:
        dtype = dtype or (torch.float16 if stored == torch.float16 else torch.bfloat16)
        source = _with_base(source, base)
    else:
        _refuse_dequantised(name, base)
    # GPU and CPU kernels quantise a few weights to different 4-bit values. Training uses a GPU if there is one, so do
    # the same here.
    device = next(iter(hardware.visible_gpus()), hardware.CPU)
    model: Any = build_model(source, settings, engine_keeps_masters=False, as_stored=True, device=device)
    dtype = dtype or _merged_dtype(model, stored or torch.float32)
    dequantise = four_bit.restore_lazily(model)
    unmerged: dict[nn.Module, list[Any]] = {}
    if is_adapter(model):
        if source.config.is_encoder_decoder and adapts_tied_weights(model):
            raise UserError(
                f"{name} adapts embeddings that several layers share, and cannot be merged. Use it unmerged."
            )
        model, unmerged = unload_adapter(model)
    write_model_metadata(folder, model, source)
    _copy_prompting_files(source, folder)
    first_names: dict[Tensor, str] = {}
    names = {name: first_names.setdefault(tensor, name) for name, tensor in model.state_dict(keep_vars=True).items()}
    by_name = {name: tensor for tensor, name in first_names.items()}

    def read(name: str) -> Tensor:
        layer = model.get_submodule(name.rpartition(".")[0])
        dequantise(layer)
        for adapter in unmerged.pop(layer, []):
            # Merge in fp32, so that the result is rounded only once.
            adapter.float().merge()
        tensor: Tensor = by_name[name].data
        by_name[name].data = tensor.new_empty(0)
        return tensor

    specs = {name: TensorSpec.of(tensor) for name, tensor in by_name.items()}
    write_weights(folder, model, specs, read, dtype, {name: first for name, first in names.items() if name != first})
    if unmerged:
        paths = {module: path for path, module in model.named_modules()}
        layer = next(iter(unmerged))
        raise WrongWeightsError(f"the adapter of {paths.get(layer, type(layer).__name__)} was not merged")


def _precision_of_run(name: str) -> str | None:
    """Return the training precision of a checkpoint or a run's folder, or None if the toolkit did not write it."""
    if is_checkpoint(name):
        return str(Checkpoint(Path(name)).state["written_by"]["precision"])
    return stored_record(Path(name)).get("precision")


def _merged_dtype(model: Any, stored: torch.dtype) -> torch.dtype:
    """Return the base's stored dtype, or fp32 if that dtype would round away too much of the adapter's update."""
    if stored == torch.float32 or not is_adapter(model):
        return stored
    if (fraction := fraction_after_rounding(model, stored)) >= _MIN_FRACTION_AFTER_ROUNDING:
        return stored
    name = str(stored).removeprefix("torch.")
    notify(
        f"The model is written in float32, since {name} would round away {1 - fraction:.0%} of the adapter's change. "
        "Serve it in float32 too, or serve the adapter beside its base."
    )
    return torch.float32


def _copy_prompting_files(source: ModelSource, folder: Path) -> None:
    """Copy the files with prompts and chat templates that neither the model nor its tokenizer saves."""
    location = str(source.adapter or source.weights)
    names = [*_SENTENCE_TRANSFORMERS_FILES] if not source.sentence else []
    if not (folder / "chat_template.jinja").exists():
        # Older processors keep their chat template in a separate file.
        names.append("chat_template.json")
    for name in names:
        if not (folder / name).exists() and (path := find_file(location, name)):
            shutil.copyfile(path, folder / name)


def _refuse_dequantised(name: str, base: str | None) -> None:
    """Refuse `--base dequantized` for a model that was never in 4 bits. `--base original` is harmless there."""
    if base == "dequantized":
        raise UserError(f"{name} was not trained on a base in 4 bits. Drop --base.")


def _with_base(source: ModelSource, base: str | None) -> ModelSource:
    """Return the model source set to load the base weights that `base` asks for: dequantised or original.

    A notice tells the user which of the two is used.
    """
    assert source.quantisation
    if base != "original":
        hint = "" if source.quantisation.stored else " For the original weights, add --base original."
        notify(f"The base is the dequantised one: its weights have the values that the 4-bit model uses.{hint}")
        return source
    if source.quantisation.stored:
        raise UserError(f"{source.weights} is stored in 4 bits, and has no original weights. Drop --base.")
    notify("The base is the original one. The adapter was trained on its 4-bit form, so results will differ a little.")
    return replace(source, quantisation=None)
