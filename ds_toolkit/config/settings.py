"""Define `Settings`, which holds the values of all flags of a run. Importing this module does not import torch.

`config.defaults` and `setup.resolve_settings` fill in the flags that the user left unset.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from ds_toolkit.config.exclusions import LORA_FLAGS, refuse_exclusive_flags
from ds_toolkit.config.facts import Declarations, Fact, flags_of, require_in_range
from ds_toolkit.config.groups import AllGroups, Names
from ds_toolkit.config.task_flags import TASK_FLAGS, flags_of_task
from ds_toolkit.config.trainer_flags import FORWARDED
from ds_toolkit.errors import UserError
from ds_toolkit.utils.urls import refuse_credentials

# FLAGS has the toolkit's own flags and those of the built-in tasks. ALL_FLAGS adds the flags that are forwarded to the
# Trainer.
FLAGS = flags_of(AllGroups) | TASK_FLAGS
ALL_FLAGS = FLAGS | FORWARDED
# The flags that turn on the activation checkpointing of whole blocks, or configure it.
CHECKPOINTING_FLAGS = frozenset(
    f"{kind}_checkpointing{suffix}" for kind in ("activation", "gradient") for suffix in ("", "_kwargs")
)
_URL_FLAGS = ("output_dir", "resume_from_checkpoint", "train_file", "validation_file", "test_file", "data_dir")

Precision = Literal["fp32", "bf16", "fp16"]


def parse_size(text: str, flag: str) -> int:
    """Convert a size such as 24GB to bytes. GB is read as GiB, because device memory is sold in binary units."""
    size = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([MGT])i?B?", text.strip(), re.IGNORECASE)
    if not size or not float(size[1]):
        raise UserError(f"{flag} is {text!r}. Give a size with its unit, such as 24GB.")
    return int(float(size[1]) * 1024 ** (2 + "MGT".index(size[2].upper())))


@dataclass(frozen=True)
class Settings(AllGroups):
    """The values of all flags of a run. The constructor refuses values that are out of range or contradictory."""

    @classmethod
    def of(cls, values: dict[str, Any]) -> "Settings":
        """Build settings from flag values that already have their types, and mark those flags as set by the user."""
        values = _with_peft_switch(values)
        if "all-linear" in (targets := values.get("lora_target_modules") or ()):
            if len(targets) > 1:
                raise UserError("--lora_target_modules all-linear stands alone. Drop the other names, or name all.")
            values = values | {"lora_target_modules": None}
        return cls(given=frozenset(values)).updated(values)

    def updated(self, values: dict[str, Any]) -> "Settings":
        """Return a copy of the settings in which the flags named in `values` have new values.

        `values` may mix general flags, task-specific flags and flags that are forwarded to `TrainingArguments`.
        """
        task_flags = TASK_FLAGS | flags_of_task(values.get("task", self.task))
        return replace(
            self,
            **{name: value for name, value in values.items() if name not in FORWARDED and name not in task_flags},
            task_values=self.task_values | {name: value for name, value in values.items() if name in task_flags},
            forwarded=self.forwarded | {name: value for name, value in values.items() if name in FORWARDED},
        )

    def with_defaults(self, values: dict[str, Any]) -> "Settings":
        """Return a copy of the settings with `values` applied, except to flags that the user has set."""
        return self.updated({name: value for name, value in values.items() if name not in self.given})

    def with_precision(self, has_fast_bf16: bool) -> "Settings":
        return replace(self, bf16=has_fast_bf16 and not self.fp16) if self.bf16 is None else self

    def value(self, name: str) -> Any:
        """Return a flag's value by name, whether the flag is general, task-specific or for `TrainingArguments`.

        An unset flag for `TrainingArguments` gives None, and not the default of transformers.
        """
        if name in vars(self):
            return getattr(self, name)
        return (self.task_values | self.forwarded).get(name, flags_for(self.task)[name].default)

    def values_with(self, fact: Fact) -> dict[str, Any]:
        """Return the values of the flags that are marked with `fact`, by name.

        A flag that is only forwarded to `TrainingArguments` is left out if it is unset.
        """
        names = flags_with(fact, self.task)
        return {name: value for name, value in self.as_dict().items() if name in names}

    def as_dict(self) -> dict[str, Any]:
        """Return the values of all flags by name, as run.json and checkpoints record them.

        A flag that is only forwarded to `TrainingArguments` is left out if it is unset.
        """
        values, flags = vars(self) | self.task_values, FLAGS | flags_of_task(self.task)
        return {name: values.get(name, flag.default) for name, flag in flags.items()} | self.forwarded

    @property
    def model_name(self) -> str:
        """The value of --model_name_or_path or --config_name, or "" if neither is set."""
        return str(self.model_name_or_path or self.config_name or "")

    @property
    def writes_files(self) -> bool:
        return bool(self.do_train or self.do_predict or self.output_dir)

    @property
    def step_limit(self) -> int | None:
        """The value of --max_steps, or None if --num_train_epochs decides the run's length."""
        steps = int(self.forwarded.get("max_steps", 0))
        return steps if steps > 0 else None

    @property
    def has_rewards(self) -> bool:
        """Whether the flags name something that rewards completions, which makes the task GRPO."""
        return bool(self.value("reward_funcs") or self.value("environment_factory"))

    @property
    def has_tools(self) -> bool:
        return bool(self.value("tools") or self.value("environment_factory"))

    @property
    def samples_rows(self) -> bool:
        """Whether the run trains on the model's own samples, as GRPO and on-policy distillation do."""
        return self.has_rewards or bool(self.value("lmbda"))

    @property
    def has_training_rows(self) -> bool:
        return bool(self.train_file or self.dataset_name or self.data_dir)

    @property
    def applies_chat_template(self) -> bool:
        return bool(self.system_prompt if self.apply_chat_template is None else self.apply_chat_template)

    @property
    def shuffle_seed(self) -> int | None:
        """The seed that shuffles the training rows, or None if they keep their order."""
        return self.row_seed if self.train_sampling_strategy == "random" else None

    @property
    def row_seed(self) -> int:
        """The seed for shuffling the rows, mixing several data sources and drawing the validation split."""
        return self.seed if self.data_seed is None else self.data_seed

    @property
    def precision(self) -> Precision:
        return "fp16" if self.fp16 else "bf16" if self.bf16 else "fp32"

    @property
    def is_rounded_coarsely(self) -> bool:
        """Whether matrix products are computed in half precision or TF32."""
        return self.precision != "fp32" or bool(self.forwarded.get("tf32"))

    @property
    def kernel_flag(self) -> str | None:
        """The string "--torch_compile" or "--use_liger_kernel" if that flag is set, and otherwise None."""
        return "--torch_compile" if self.torch_compile else "--use_liger_kernel" if self.use_liger_kernel else None

    @property
    def recomputes(self) -> bool:
        """Whether activation checkpointing is on."""
        return any(map(self.value, ("activation_offloading", "activation_checkpointing", "gradient_checkpointing")))

    @property
    def offloads_activations(self) -> bool:
        """Whether activation checkpointing keeps the blocks' inputs in CPU memory.

        Both --activation_offloading and "offload" in --activation_checkpointing_kwargs turn that on.
        """
        return bool(self.activation_offloading or (self.recomputes and self._recomputing_options.get("offload")))

    @property
    def _recomputing_options(self) -> dict[str, Any]:
        return self.value("activation_checkpointing_kwargs") or self.value("gradient_checkpointing_kwargs") or {}

    @property
    def recomputed_every(self) -> int:
        """The interval of activation checkpointing: N if every Nth block is checkpointed, or 0 if none is."""
        return int(self._recomputing_options.get("every_n_layers", 1)) if self.recomputes else 0

    @property
    def ddp_keeps_buckets(self) -> bool:
        """Whether DDP keeps its initial gradient buckets, instead of rebuilding them after the first step.

        DDP keeps the buckets if `find_unused_parameters` is on. The toolkit turns that option on by default, except
        under reentrant activation checkpointing, which does not support it.
        """
        return bool(self.forwarded.get("ddp_find_unused_parameters", not self.is_reentrant))

    @property
    def is_reentrant(self) -> bool:
        """Whether activation checkpointing is reentrant, and so runs a separate backward pass for each block."""
        # transformers sets use_reentrant=False only if it gets no options to pass on to torch.
        for_torch = self._recomputing_options.keys() - {"every_n_layers", "offload"}
        return bool(self._recomputing_options.get("use_reentrant", for_torch))

    @property
    def memory_limit_bytes(self) -> int | None:
        return None if self.memory_limit is None else parse_size(self.memory_limit, "--memory_limit")

    def __post_init__(self) -> None:
        if self.memory_limit is not None:
            parse_size(self.memory_limit, "--memory_limit")
        values = self.as_dict()
        require_in_range(values, flags_for(self.task))
        for name in _URL_FLAGS:
            for value in listed(values[name]):
                refuse_credentials(value, f"--{name}")
        if type(every := self._recomputing_options.get("every_n_layers", 1)) is not int or every < 1:
            raise UserError(
                f"every_n_layers is {every!r} in --activation_checkpointing_kwargs. Give a whole number of at least 1."
            )
        if not all(0 < weight < math.inf for weight in self.train_weights or ()):
            raise UserError(f"--train_weights is {self.train_weights}. Give numbers above 0, or leave that source out.")
        if self.validation_split > 1 and self.validation_split % 1:
            raise UserError(f"--validation_split is {self.validation_split}. Give a share below 1, or a whole number.")
        refuse_exclusive_flags(self)


def _with_peft_switch(values: dict[str, Any]) -> dict[str, Any]:
    """Apply --use_peft as TRL does. If true, fill in TRL's LoRA defaults. If false, discard the LoRA flags."""
    if values.get("use_peft") is False:
        return {name: value for name, value in values.items() if name not in LORA_FLAGS}
    if values.get("use_peft"):
        dropout = 0.0 if values.get("disable_dropout") else 0.05
        return {"lora_rank": 16, "lora_alpha": 32.0, "lora_dropout": dropout} | values
    return values


def listed(names: Names) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else names


def with_paths(values: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Return the flags' values, with `change` applied to each value that may be a path."""
    paths = {name: values[name] for name in flags_with(Fact.PATH, values.get("task")) if name in values}
    return values | {name: change(v) if isinstance(v, str) else [*map(change, v)] for name, v in paths.items()}


def flags_for(task: object) -> Declarations:
    """Return the declarations of all flags that a run can have. `task` is the run's value of --task.

    Several tasks may declare a flag of the same name, such as --beta. The declaration of the run's task is then used.
    """
    return ALL_FLAGS | flags_of_task(task)


def flags_with(fact: Fact, task: object = None) -> tuple[str, ...]:
    """Return the names of the flags that are declared with the marker `fact`, such as `Fact.PATH`.

    `task` is a value of --task, and the flags that this task declares are searched too. If `fact` combines several
    markers, a flag needs only one of them.
    """
    return tuple(name for name, flag in flags_for(task).items() if flag.metadata["facts"] & fact)
