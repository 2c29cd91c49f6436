"""Track the conversion of another fine-tuning tool's settings file to this toolkit's flags.

Each key of the file ends up in one of three lists: carried over to a flag, not needed here, or not carried over.
"""

import math
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ds_toolkit.config.exclusions import lone_flags
from ds_toolkit.config.foreign_keys import LORA, NEEDLESS, UNSUPPORTED
from ds_toolkit.config.legacy_flags import LEGACY_FLAGS
from ds_toolkit.config.parsing import convert, typed_values
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.trainer_flags import FORWARDED, REFUSED
from ds_toolkit.errors import UserError
from ds_toolkit.utils import notices

# The keys that mean the same here as in all these tools, which build on TrainingArguments. Any other key may have
# another meaning here, even if a flag has the same name.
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
    """One dataset that another tool's settings file names: a local file or a dataset on the hub."""

    name: str
    is_local: bool = False
    config: str | None = None
    split: str | None = None
    weight: float = 1.0


@dataclass
class Conversion:
    """The state of converting another tool's settings file: the keys that remain, and the flags made so far."""

    tool: str
    # The keys that have not been converted yet.
    left: dict[str, Any]
    settings: dict[str, Any] = field(default_factory=dict)
    carried: list[str] = field(default_factory=list)
    # The keys that are not needed, and the keys that cannot be carried over, each with the reason.
    needless: dict[str, str] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    # The ways in which a run here will still differ from the other tool's run.
    differences: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.needless = {key: "no value is given" for key, value in self.left.items() if value in (None, "")}
        self.left = {key: value for key, value in self.left.items() if key not in self.needless}

    def take(self, key: str, kind: Any = str, default: Any = None) -> Any:
        """Remove a key from the unconverted keys, mark it as carried over, and return its value as the type `kind`.

        Return `default` if the key is absent. If `kind` is None, the value is returned as it was read.
        """
        if key not in self.left:
            return default
        self.carried.append(key)
        value = self.left.pop(key)
        return value if kind is None else typed(key, value, kind)

    def set(self, key: str, **values: Any) -> None:
        """Set this toolkit's flags to `values`, as the translation of `key` in the other tool's settings file.

        If this toolkit would refuse those flags, they are not set, and `key` is marked as not carried over.
        """
        try:
            with notices.held():
                # A system prompt of the form @file stays as it is, so that the run reads the file.
                others = {name: value for name, value in values.items() if name != "system_prompt"}
                ours = typed_values(others, self.settings.get("task"))
                ours |= {name: str(value) for name, value in values.items() if name == "system_prompt"}
                Settings.of(self.settings | ours)
            self.settings |= ours
        except UserError as error:
            self.drop(key, str(error).rstrip("."))

    def assume(self, **defaults: Any) -> None:
        """Give flags the other tool's default values, unless the conversion has already set those flags.

        Call this where the two tools' defaults differ, so that the converted run behaves like the original.
        """
        for name, value in defaults.items():
            if name not in self.settings:
                self.set(name, **{name: value})

    def drop(self, key: str, reason: str, is_needless: bool = False) -> None:
        """Record that `key` in the other tool's settings file becomes no flag, with the `reason` to show the user.

        The report lists the key under "Not needed" if `is_needless` is true, and otherwise under "Not carried over".
        """
        self.left.pop(key, None)
        self.carried = [carried for carried in self.carried if carried != key]
        (self.needless if is_needless else self.dropped)[key] = reason

    def ignore(self, keys: Collection[str], reason: str) -> None:
        """Mark `keys` of the other tool's settings file as not needed here. Keys already converted are skipped."""
        for key in [key for key in self.left if key in keys]:
            self.drop(key, reason, is_needless=True)

    def drop_rest(self, owner: str, entry: Mapping[str, Any], known: Iterable[str]) -> None:
        """Report the unsupported keys of `entry`, a mapping that is nested in the other tool's settings file.

        Every key that is not in `known` is marked as not carried over. `owner` is the mapping's name, so the report
        shows a key as, for example, "datasets[0].shards".
        """
        for key in (key for key in entry if key not in known and entry[key] is not None):
            self.drop(f"{owner}.{key}", "there is no such setting here")

    def rename(self, names: Mapping[str, str]) -> None:
        for theirs, ours in names.items():
            if theirs in self.left:
                self.set(theirs, **{ours: self.take(theirs, None)})

    def entries(self, key: str, value: Any) -> list[dict[str, Any]]:
        if not isinstance(value, list) or not all(isinstance(entry, dict) for entry in value):
            raise UserError(f"{key} must be a list of mappings, as {self.tool} has it. Correct that.")
        return value

    def set_lora(self, rank: int, alpha: float, dropout: float, targets: list[str] | None) -> None:
        self.set("lora", lora_rank=rank, lora_alpha=alpha, lora_dropout=dropout, lora_target_modules=targets)
        self.rename(LORA)

    def continue_adapter(self, key: str) -> None:
        self.set(key, model_name_or_path=self.take(key))
        self.rename({"loraplus_lr_ratio": "loraplus_lr_ratio"})

    def set_4_bits(self, key: str, kind: str, is_nested: bool) -> None:
        """Turn on --load_in_4bit, and note a difference if the other tool quantises in another way.

        `kind` is the other tool's 4-bit data type, and `is_nested` says whether that tool uses double quantisation.
        """
        self.set(key, load_in_4bit=True)
        if kind.lower() != "nf4" or not is_nested:
            theirs = kind if is_nested else f"{kind} without double quantisation"
            self.differences.append(f"The base is in NF4 with double quantisation, and not in {theirs}.")

    def peft_targets(self) -> list[str]:
        self.differences.append("PEFT's default LoRA targets are taken to be q_proj and v_proj, as in most decoders.")
        return ["q_proj", "v_proj"]

    def set_data(self, key: str, datasets: list[Dataset], split: str = "train") -> None:
        """Set the flags that name `datasets` as the training or the validation data.

        A run can read only one dataset from the hub. If the other tool's file names several, the flags refer to local
        folders instead, and the conversion's report tells the user to download the datasets there.
        """
        first, settings = datasets[0], self.settings
        named = (settings.get("dataset_name"), settings.get("dataset_config_name"))
        may_use_hub = split == "train" or named == (first.name, first.config)
        is_one_dataset = {dataset._replace(split=None) for dataset in datasets} == {first._replace(split=None)}
        self.differences += [
            f"Each epoch takes another {dataset.weight:g} of {dataset.name}, and not always the same rows."
            for dataset in datasets
            if dataset.weight < 1
        ]
        if is_one_dataset and may_use_hub and not first.is_local:
            flag = "dataset_train_split" if split == "train" else "dataset_test_split"
            splits = "+".join(dataset.split or "train" for dataset in datasets)
            self.set(key, dataset_name=first.name, dataset_config_name=first.config, **{flag: splits})
            self.set(key, train_weights=[first.weight] if first.weight != 1 else None)
            return
        self.set(key, **{f"{split}_file": [dataset.name for dataset in datasets]})
        if any(dataset.weight != 1 for dataset in datasets):
            self.set(key, train_weights=[dataset.weight for dataset in datasets])
        for name, is_local_file, config, own_split, _ in datasets:
            if not is_local_file:
                self.differences.append(
                    f"{name} is named as a folder, since only one dataset can come from the hub. Fetch its files "
                    "there with `hf download --repo-type dataset`."
                )
            if chosen := " and ".join(filter(None, (config, own_split if own_split != "train" else None))):
                self.differences.append(f"All of {name} is read, and not only {chosen}. Name just those files.")

    def first_rows(self, dataset: Dataset) -> Dataset:
        """If a dataset's weight is a fraction, replace the weight with a slice of the first rows, such as train[:20%].

        The fraction is rounded to a whole percent, because the `datasets` library accepts only whole percentages.
        """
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
        """Mark `key` as not carried over if a run here might not read the validation `column` that the key names.

        The other tools can name different columns for training and validation data. Here a single flag, `flag`, names
        the column for both. So the validation column is sure to be read in only two cases:

        - `flag` names the same column.
        - `flag` is unset, and the column has a name that a run recognises by itself. `is_usual` says whether it has.
        """
        named = self.settings.get(flag)
        if named and named != column:
            self.drop(key, f"validation rows are read from {named}, as training rows are; rename {column}")
        elif not (named or is_usual):
            self.drop(key, f"{column} is read only if it is recognised; check with --dry_run")

    def finish(self) -> None:
        """Convert the keys that mean the same in all supported tools, and record why each other key is left out."""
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
            self.ignore([key], NEEDLESS["flash_attention"])
        if str(self.left.get("fsdp", "no")).lower() not in _OFF or "fsdp_config" in self.left:
            written = str([self.take(key, None) for key in ("fsdp", "fsdp_config", "fsdp_version")]).lower()
            stage = "zero2" if "shard_grad_op" in written else "zero3"
            strategy = f"{stage}-offload" if "offload_params': 'true" in written or "'offload'" in written else stage
            self.set("fsdp", strategy=strategy)
            self.differences.append(f"{strategy} takes the place of FSDP, whose other options do not apply.")
        for key in ("model_revision", "revision_of_model"):
            if key in self.left:
                is_usual = self.left[key] == "main"
                self.drop(
                    key, "that is the default" if is_usual else "download that revision, and name its folder", is_usual
                )


def typed(key: str, value: Any, kind: Any = str) -> Any:
    """Convert the value of a key in another tool's settings file to the type `kind`. None stays None."""
    try:
        return None if value is None else convert(key, value, kind)
    except UserError as error:
        raise UserError(str(error).removeprefix("--")) from None


def is_local(name: str) -> bool:
    return os.path.exists(name) or name.lower().endswith(_DATA_SUFFIXES) or name.startswith((".", "/", "~"))
