"""One file's keys on their way to our settings. Each ends up as carried over, not needed, or not carried over."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ds_toolkit.config.defaults import lone_flags
from ds_toolkit.config.foreign.names import LORA, NEEDLESS, UNSUPPORTED
from ds_toolkit.config.legacy_flags import LEGACY_FLAGS
from ds_toolkit.config.parsing import convert, typed_values
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.trainer_flags import FORWARDED, REFUSED
from ds_toolkit.errors import UserError
from ds_toolkit.utils import notices

# These tools build on TrainingArguments, so its names mean the same everywhere. Other equal names need not.
_SHARED = {
    *FORWARDED,
    *LEGACY_FLAGS,
    *("model_name_or_path", "trust_remote_code", "output_dir", "do_train", "do_eval", "do_predict", "optim"),
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps", "logging_steps"),
    *("bf16", "fp16", "use_cpu", "deepspeed", "ddp_timeout", "ddp_backend", "torch_compile", "use_liger_kernel"),
    *("seed", "data_seed", "label_smoothing_factor", "dataloader_drop_last", "resume_from_checkpoint"),
    *("push_to_hub", "hub_model_id", "hub_private_repo", "hub_revision", "preprocessing_num_workers"),
    "router_aux_loss_coef",
}
_OFF = ("false", "no", "off", "none", "0", "0.0", "[]", "{}")
_DATA_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".txt", ".md", ".gz")


class Dataset(NamedTuple):
    """One entry of a file's list of datasets."""

    name: str
    is_local: bool = False
    config: str | None = None
    split: str | None = None
    weight: float = 1.0


@dataclass
class Conversion:
    """The state of converting one file."""

    tool: str
    # The keys that nothing has dealt with yet.
    left: dict[str, Any]
    settings: dict[str, Any] = field(default_factory=dict)
    carried: list[str] = field(default_factory=list)
    # By key, the reason.
    needless: dict[str, str] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    # How the run will differ, in spite of what was carried over.
    differences: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.needless = {key: "no value is given" for key, value in self.left.items() if value in (None, "")}
        self.left = {key: value for key, value in self.left.items() if key not in self.needless}

    def take(self, key: str, kind: Any = str, default: Any = None) -> Any:
        """A key's value, which the caller carries over."""
        if key not in self.left:
            return default
        self.carried.append(key)
        value = self.left.pop(key)
        return value if kind is None else typed(key, value, kind)

    def set(self, key: str, **values: Any) -> None:
        """Add the settings that a key stands for. If a run here would refuse them, the key is not carried over."""
        try:
            with notices.held():
                # A text that names a file stays as it is, for the run to read.
                ours = typed_values({name: value for name, value in values.items() if name != "system_prompt"})
                ours |= {name: str(value) for name, value in values.items() if name == "system_prompt"}
                Settings.of(self.settings | ours)
            self.settings |= ours
        except UserError as error:
            self.drop(key, str(error).rstrip("."))

    def assume(self, **defaults: Any) -> None:
        """Spell out the tool's own defaults, where they are not ours."""
        for name in (name for name in defaults if name not in self.settings):
            self.set(name, **{name: defaults[name]})

    def drop(self, key: str, reason: str, is_needless: bool = False) -> None:
        self.left.pop(key, None)
        self.carried = [each for each in self.carried if each != key]
        (self.needless if is_needless else self.dropped)[key] = reason

    def drop_rest(self, owner: str, entry: Mapping[str, Any], known: Iterable[str]) -> None:
        """List the keys of a nested entry that nothing has read."""
        for key in (key for key in entry if key not in known and entry[key] is not None):
            self.drop(f"{owner}.{key}", "there is no such setting here")

    def rename(self, names: Mapping[str, str]) -> None:
        for theirs, ours in names.items():
            if theirs in self.left:
                self.set(theirs, **{ours: self.take(theirs, None)})

    def entries(self, key: str, value: Any) -> list[dict[str, Any]]:
        if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
            raise UserError(f"{key} must be a list of mappings, as {self.tool} has it. Correct that.")
        return value

    def set_lora(self, rank: int, alpha: float, dropout: float, targets: list[str] | None) -> None:
        self.set("lora", lora_rank=rank, lora_alpha=alpha, lora_dropout=dropout, lora_target_modules=targets)
        self.rename(LORA)

    def continue_adapter(self, key: str) -> None:
        self.set(key, model_name_or_path=self.take(key))
        self.rename({"loraplus_lr_ratio": "loraplus_lr_ratio"})

    def set_4_bits(self, key: str, kind: str, is_nested: bool) -> None:
        """Carry over a base in bitsandbytes' 4 bits, which the tool holds in this kind."""
        self.set(key, load_in_4bit=True)
        if kind.lower() != "nf4" or not is_nested:
            theirs = kind if is_nested else f"{kind} without double quantisation"
            self.differences.append(f"The base is in NF4 with double quantisation, and not in {theirs}.")

    def peft_targets(self) -> list[str]:
        self.differences.append("PEFT's default LoRA targets are taken to be q_proj and v_proj, as in most decoders.")
        return ["q_proj", "v_proj"]

    def set_data(self, key: str, datasets: list[Dataset], split: str = "train") -> None:
        """Name the data. Only one dataset can come from the hub, so others are named as the folders that they need."""
        first, settings = datasets[0], self.settings
        is_open = split == "train" or (settings.get("dataset_name"), settings.get("dataset_config_name")) == (
            first.name,
            first.config,
        )
        is_one = {each._replace(split=None) for each in datasets} == {first._replace(split=None)}
        for each in datasets:
            if each.weight < 1:
                self.differences.append(
                    f"Each epoch takes another {each.weight:g} of {each.name}, and not always the same rows."
                )
        if is_one and is_open and not first.is_local:
            flag = "dataset_train_split" if split == "train" else "dataset_test_split"
            splits = "+".join(each.split or "train" for each in datasets)
            self.set(key, dataset_name=first.name, dataset_config_name=first.config, **{flag: splits})
            self.set(key, train_weights=[first.weight] if first.weight != 1 else None)
            return
        self.set(key, **{f"{split}_file": [each.name for each in datasets]})
        if any(each.weight != 1 for each in datasets):
            self.set(key, train_weights=[each.weight for each in datasets])
        for each in datasets:
            if not each.is_local:
                self.differences.append(
                    f"{each.name} is named as a folder, since only one dataset can come from the hub. Fetch its files "
                    "there with `hf download --repo-type dataset`."
                )
            if chosen := " and ".join(filter(None, (each.config, each.split if each.split != "train" else None))):
                self.differences.append(f"All of {each.name} is read, and not only {chosen}. Name just those files.")

    def first_rows(self, dataset: Dataset) -> Dataset:
        """Turn a weight below 1 into a slice of the dataset's first rows, which `datasets` takes in whole percent."""
        splits = (dataset.split or "train").split("+")
        if not 0 < dataset.weight < 1 or "[" in (dataset.split or ""):
            return dataset
        percent = max(1, round(100 * dataset.weight))
        if not math.isclose(percent, 100 * dataset.weight):
            self.differences.append(
                f"A slice is in whole percent, so {percent}% of {dataset.name} is read, and not {dataset.weight:g}."
            )
        return dataset._replace(split="+".join(f"{split}[:{percent}%]" for split in splits), weight=1.0)

    def check_validation_column(self, key: str, flag: str, column: Any, is_usual: bool) -> None:
        """List a validation entry's column if a run would not read it. One flag names the column of every split."""
        named = self.settings.get(flag)
        if named and named != column:
            self.drop(key, f"validation rows are read from {named}, as training rows are; rename {column}")
        elif not (named or is_usual):
            self.drop(key, f"{column} is read only if it is recognised; check with --dry_run")

    def finish(self) -> None:
        """Deal with the keys that the tools share, and list the rest."""
        self._attention_and_sharding()
        for key, value in list(self.left.items()):
            legacy, is_off = LEGACY_FLAGS.get(key), str(value).lower() in _OFF
            if key in NEEDLESS:
                self.drop(key, NEEDLESS[key], is_needless=True)
            elif legacy and not (legacy.name or legacy.is_refused):
                self.drop(key, legacy.remark, is_needless=True)
            elif key in LORA:
                self.drop(key, "no new adapter is made", is_needless=True)
            elif key in _SHARED or key in REFUSED:
                self.set(key, **{key: self.take(key, None)})
            elif key in UNSUPPORTED and is_off:
                self.drop(key, "it is off", is_needless=True)
            else:
                self.drop(key, UNSUPPORTED.get(key, "there is no such setting here"))
        for name, needed in lone_flags(Settings.of(self.settings)).items():
            del self.settings[name]
            self.drop(name, f"it does nothing without {needed}", is_needless=True)
        if self.settings.get("packing"):
            self.differences.append(
                "With packing, a step is a fixed number of rows that have as many tokens on average, and no row "
                "attends to another."
            )
        if (path := self.settings.get("deepspeed")) and not os.path.exists(path):
            self.differences.append(f"There is no file {path} here. Copy it, or replace it with a strategy.")
        if "8bit" in (optimizer := self.settings.get("optim", "")) or "paged" in optimizer:
            self.differences.append(f"{optimizer} needs bitsandbytes, and goes with no ZeRO strategy.")

    def _attention_and_sharding(self) -> None:
        for key in ("attn_implementation", "attention", "attn"):
            if str(self.left.get(key)) in ("eager", "sdpa"):
                self.set(key, attn_implementation=self.take(key))
            elif key in self.left:
                self.drop(key, NEEDLESS["flash_attention"], is_needless=True)
        if str(self.left.get("fsdp", "no")).lower() not in _OFF or "fsdp_config" in self.left:
            written = str([self.take(key, None) for key in ("fsdp", "fsdp_config", "fsdp_version")]).lower()
            stage = "zero2" if "shard_grad_op" in written else "zero3"
            strategy = stage + "-offload" * ("offload_params': 'true" in written or "'offload'" in written)
            self.set("fsdp", strategy=strategy)
            self.differences.append(f"{strategy} takes the place of FSDP, whose other options do not apply.")
        for key in ("model_revision", "revision_of_model"):
            if key in self.left:
                is_usual = self.left[key] == "main"
                self.drop(
                    key, "that is the default" if is_usual else "download that revision, and name its folder", is_usual
                )


def typed(key: str, value: Any, kind: Any = str) -> Any:
    """A key's value in the type that the tool has for it, or None if it has none."""
    try:
        return None if value is None else convert(key, value, kind)
    except UserError as error:
        raise UserError(str(error).removeprefix("--")) from None


def is_local(name: str) -> bool:
    return os.path.exists(name) or name.lower().endswith(_DATA_SUFFIXES) or name.startswith((".", "/", "~"))
