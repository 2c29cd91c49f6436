"""Export a checkpoint, a finished run or an adapter as a plain Hugging Face model, in one process."""

import random
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import AutoConfig

from ds_toolkit.checkpoints.finished import stored_record
from ds_toolkit.checkpoints.folders import open_verified
from ds_toolkit.checkpoints.local_paths import remove_local_paths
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
from ds_toolkit.models.load.lora import active_layer, adapts_tied_weights
from ds_toolkit.models.source import ModelSource, loading, open_model
from ds_toolkit.models.stored.files import find_file
from ds_toolkit.models.stored.sentence import MODULES
from ds_toolkit.tokenize.prompt_format import save_as_served
from ds_toolkit.utils import hardware
from ds_toolkit.utils.notices import notify

# A merged model keeps its base's dtype only if this fraction of the adapter's update survives the rounding.
_MIN_FRACTION_AFTER_ROUNDING = 0.9
# The number of LoRA layers on which that fraction is measured.
_SAMPLED_LAYERS = 16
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
    """Write the model `name` to `output_dir` as a plain Hugging Face model, and read the files back to check them.

    An adapter is merged into its base model. For a QLoRA adapter, `base` chooses between the "dequantized" and the
    "original" base weights.

    The files go into a temporary folder, which is renamed to `output_dir` at the end. `write_card` is called with that
    folder just before the rename, to add a model card.
    """
    require_empty(output_dir)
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


def require_empty(output_dir: Path) -> None:
    if output_dir.exists() and (not output_dir.is_dir() or any(output_dir.iterdir())):
        raise UserError(f"{output_dir} exists and is not an empty folder. Choose another --output_dir.")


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

    `name` is the path or hub name that the user gave. `location` equals `name`, except for a checkpoint, which has
    first been unpacked into a temporary folder.

    Weights are loaded in their stored dtype, so that they stay memory-mapped and take no memory.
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
        source = _with_base(source, base, is_stored_in_4_bits=bool(source.quantisation.stored))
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
        model, unmerged = _unload_adapter(model)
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


def _unload_adapter(model: Any) -> tuple[Any, dict[nn.Module, list[Any]]]:
    """Remove the adapter from a peft model, so that the caller can merge the adapter one layer at a time.

    Return the base model, and a dict from each adapted base layer to the adapter layers that must be merged into it.
    """
    was_tied = bool(
        model.get_output_embeddings() and model.all_tied_weights_keys and not model.config.is_encoder_decoder
    )
    unties = adapts_tied_weights(model)
    tuners: list[Any] = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    for module in model.modules():
        if isinstance(module, ModulesToSaveWrapper):
            # Keep the trained copy. `unload` would restore the untrained layer, such as a classifier's random head.
            module.original_module = active_layer(module)
    plain = model.unload()
    head = plain.get_output_embeddings()
    if unties:
        # Untie the output head. In a shared matrix, the embeddings' update and the head's update would each affect
        # both.
        head.weight = nn.Parameter(head.weight.detach().clone())
    # The embeddings and the head are also untied if the adapter trained a copy of either.
    if was_tied and head.weight is not plain.get_input_embeddings().weight:
        plain.config.tie_word_embeddings = plain.config.get_text_config().tie_word_embeddings = False
    unmerged: dict[nn.Module, list[Any]] = {}
    for tuner in tuners:
        if isinstance(tuner, TrainableTokensLayer):
            # This layer overwrites rows instead of adding to them, so merging it twice into a tied weight is safe.
            tuner.float().merge()
        else:
            unmerged.setdefault(tuner.get_base_layer(), []).append(tuner)
    return plain, unmerged


def _precision_of_run(name: str) -> str | None:
    """Return the training precision of a checkpoint or a run's folder, or None if the toolkit did not write it."""
    if is_checkpoint(name):
        return str(Checkpoint(Path(name)).state["written_by"]["precision"])
    return stored_record(Path(name)).get("precision")


def _merged_dtype(model: Any, stored: torch.dtype) -> torch.dtype:
    """Choose the dtype in which to export a model whose base weights are stored in the dtype `stored`.

    The result is `stored`, unless rounding the merged weights to it would lose too much of the adapter's update. In
    that case the result is fp32.
    """
    if (
        stored == torch.float32
        or not is_adapter(model)
        or (fraction := _fraction_after_rounding(model, stored)) >= _MIN_FRACTION_AFTER_ROUNDING
    ):
        return stored
    name = str(stored).removeprefix("torch.")
    notify(
        f"The model is written in float32, since {name} would round away {1 - fraction:.0%} of the adapter's change. "
        "Serve it in float32 too, or serve the adapter beside its base."
    )
    return torch.float32


@torch.no_grad()
def _fraction_after_rounding(model: Any, dtype: torch.dtype) -> float:
    """Return the fraction of a LoRA adapter's update that survives rounding the merged weights to `dtype`.

    A small update can be lost, because the updated weight is rounded back to the base weight. The fraction is the
    projection of the rounded update onto the exact update, measured on a random sample of the layers. For a model
    without LoRA layers, the result is 1.
    """
    layers: list[Any] = [module for module in model.modules() if isinstance(module, LoraLayer)]
    surviving = total = 0.0
    for layer in random.Random(0).sample(layers, min(len(layers), _SAMPLED_LAYERS)):
        weight = layer.get_param() if hasattr(layer, "get_param") else layer.get_base_layer().weight
        change = layer.get_delta_weight(model.active_adapter).float()
        rounded = (weight + change).to(dtype).float() - weight.to(dtype)
        surviving += float((rounded * change).sum())
        total += float(change.square().sum())
    return surviving / total if total else 1.0


def _copy_prompting_files(source: ModelSource, folder: Path) -> None:
    """Copy the source model's sentence-transformers configs and its chat_template.json into the export folder.

    These files hold prompts and chat templates that `save_pretrained` of the model and the tokenizer does not write.
    """
    location = str(source.adapter or source.weights)
    names = [*_SENTENCE_TRANSFORMERS_FILES] if not source.sentence else []
    if not (folder / "chat_template.jinja").exists():
        # Older processors keep their chat template in a separate file.
        names.append("chat_template.json")
    for name in names:
        if not (folder / name).exists() and (path := find_file(location, name)):
            shutil.copyfile(path, folder / name)


def _refuse_dequantised(name: str, base: str | None) -> None:
    """Raise a `UserError` if `--base dequantized` was given for a model that was not trained on 4-bit weights.

    Call this only for such a model. `--base original` is harmless there, and is accepted.
    """
    if base == "dequantized":
        raise UserError(f"{name} was not trained on a base in 4 bits. Drop --base.")


def _with_base(source: ModelSource, base: str | None, is_stored_in_4_bits: bool) -> ModelSource:
    """Choose the base weights into which a QLoRA adapter is merged, and return a `ModelSource` that loads them.

    By default they are the 4-bit weights, dequantised. If `base` is "original", they are the weights from before
    quantisation. A notice tells the user which weights are used.
    """
    if base != "original":
        hint = "" if is_stored_in_4_bits else " For the original weights, add --base original."
        notify(f"The base is the dequantised one: its weights have the values that the 4-bit model uses.{hint}")
        return source
    if is_stored_in_4_bits:
        raise UserError(f"{source.weights} is stored in 4 bits, and has no original weights. Drop --base.")
    notify("The base is the original one. The adapter was trained on its 4-bit form, so results will differ a little.")
    return replace(source, quantisation=None)
