"""The settings of a run: all groups of flags, and what follows from them. Importing this does not import torch."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ds_toolkit.config.facts import Fact, flags_of, require_in_range
from ds_toolkit.config.groups import AllGroups, Names
from ds_toolkit.config.trainer_flags import FORWARDED
from ds_toolkit.errors import UserError

Precision = Literal["fp32", "bf16", "fp16"]


def parse_size(text: str, flag: str) -> int:
    """Read a size such as 24GB into bytes. GB counts as GiB, since device memory is sold in binary units."""
    size = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([MGT])i?B?", text.strip(), re.IGNORECASE)
    if not size or not float(size[1]):
        raise UserError(f"{flag} is {text!r}. Give a size with its unit, such as 24GB.")
    return int(float(size[1]) * 1024 ** (2 + "MGT".index(size[2].upper())))


@dataclass(frozen=True)
class Settings(AllGroups):
    """All flags of a run."""

    # Values for the fields in `trainer_flags.FORWARDED`.
    forwarded: dict[str, Any] = field(default_factory=dict)
    # What the user set, as opposed to defaults: a DeepSpeed file may override only the latter.
    given: frozenset[str] = frozenset()
    # For a resumed run, the commit that it loaded of each hub model, by the name that its flag gives.
    hub_commits: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, values: dict[str, Any]) -> "Settings":
        values = _with_peft_switch(values)
        if "all-linear" in (targets := values.get("lora_target_modules") or ()):
            if len(targets) > 1:
                raise UserError("--lora_target_modules all-linear stands alone. Drop the other names, or name all.")
            values = values | {"lora_target_modules": None}
        return cls(given=frozenset(values)).updated(values)

    def updated(self, values: dict[str, Any]) -> "Settings":
        own = {name: value for name, value in values.items() if name not in FORWARDED}
        forwarded = {name: value for name, value in values.items() if name in FORWARDED}
        return replace(self, **own, forwarded=self.forwarded | forwarded)

    def with_defaults(self, values: dict[str, Any]) -> "Settings":
        return self.updated({name: value for name, value in values.items() if name not in self.given})

    def with_precision(self, has_fast_bf16: bool) -> "Settings":
        return replace(self, bf16=has_fast_bf16 and not self.fp16) if self.bf16 is None else self

    def values_with(self, fact: Fact) -> dict[str, Any]:
        """The values of the flags that have this fact. Forwarded flags that were not set are left out."""
        return {name: value for name, value in self.as_dict().items() if ALL_FLAGS[name].metadata["facts"] & fact}

    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FLAGS} | self.forwarded

    @property
    def model_name(self) -> str:
        """The model or the bare config that the flags name, if they do."""
        return str(self.model_name_or_path or self.config_name or "")

    @property
    def writes_files(self) -> bool:
        return bool(self.do_train or self.do_predict or self.output_dir)

    @property
    def step_limit(self) -> int | None:
        """--max_steps, unless it leaves the run's length to the epochs."""
        steps = int(self.forwarded.get("max_steps", 0))
        return steps if steps > 0 else None

    @property
    def has_training_rows(self) -> bool:
        return bool(self.train_file or self.dataset_name or self.data_dir)

    @property
    def applies_chat_template(self) -> bool:
        return bool(self.system_prompt if self.apply_chat_template is None else self.apply_chat_template)

    @property
    def row_seed(self) -> int:
        """The seed of everything that is drawn from the rows: their order, their mixture and the validation split."""
        return self.seed if self.data_seed is None else self.data_seed

    @property
    def precision(self) -> Precision:
        return "fp16" if self.fp16 else "bf16" if self.bf16 else "fp32"

    @property
    def is_rounded_coarsely(self) -> bool:
        """Whether products are computed in half precision or TF32."""
        return self.precision != "fp32" or bool(self.forwarded.get("tf32"))

    @property
    def kernel_flag(self) -> str | None:
        """The flag that replaces the model's own kernels in training, if one is given."""
        return "--torch_compile" if self.torch_compile else "--use_liger_kernel" if self.use_liger_kernel else None

    @property
    def recomputes(self) -> bool:
        return bool(self.activation_offloading) or True in self._recomputing_switches

    @property
    def _recomputing_switches(self) -> list[bool | None]:
        return [self.forwarded.get(f"{name}_checkpointing") for name in ("activation", "gradient")]

    @property
    def offloads_activations(self) -> bool:
        """Whether recomputed blocks keep their inputs on the host, by TRL's flag or by transformers' option."""
        return bool(self.activation_offloading or (self.recomputes and self._recomputing_options.get("offload")))

    @property
    def _recomputing_options(self) -> dict[str, Any]:
        given = (self.forwarded.get(f"{name}_checkpointing_kwargs") for name in ("activation", "gradient"))
        return next(filter(None, given), {})

    @property
    def recomputed_every(self) -> int:
        """The N for which one block in N is recomputed, or 0 for none."""
        return int(self._recomputing_options.get("every_n_layers", 1)) * self.recomputes

    @property
    def ddp_keeps_buckets(self) -> bool:
        """Whether DDP keeps its buckets.

        It regroups them after a step unless it looks for unused parameters, which reentrant passes forbid.
        """
        return bool(self.forwarded.get("ddp_find_unused_parameters", not self.is_reentrant))

    @property
    def is_reentrant(self) -> bool:
        """Whether activation checkpointing runs a backward pass of its own for each block."""
        # transformers turns that off only where it is given no options for torch.
        for_torch = self._recomputing_options.keys() - {"every_n_layers", "offload"}
        return bool(self._recomputing_options.get("use_reentrant", for_torch))

    @property
    def memory_limit_bytes(self) -> int | None:
        return None if self.memory_limit is None else parse_size(self.memory_limit, "--memory_limit")

    def __post_init__(self) -> None:
        if self.memory_limit is not None:
            parse_size(self.memory_limit, "--memory_limit")
        require_in_range(self.as_dict(), ALL_FLAGS)
        if type(every := self._recomputing_options.get("every_n_layers", 1)) is not int or every < 1:
            raise UserError(
                f"every_n_layers is {every!r} in --activation_checkpointing_kwargs. Give a whole number of at least 1."
            )
        if self.activation_offloading and set(self._recomputing_switches) - {None} == {False}:
            raise UserError("--activation_offloading needs activation checkpointing, which is turned off. Drop one.")
        if not all(0 < weight < math.inf for weight in self.train_weights or ()):
            raise UserError(f"--train_weights is {self.train_weights}. Give numbers above 0, or leave that source out.")
        if self.validation_split > 1 and self.validation_split % 1:
            raise UserError(f"--validation_split is {self.validation_split}. Give a share below 1, or a whole number.")
        for first, second in _EXCLUSIVE:
            if getattr(self, first) and getattr(self, second):
                raise UserError(f"--{first} and --{second} exclude each other. Give one of them.")


def _with_peft_switch(values: dict[str, Any]) -> dict[str, Any]:
    """Apply --use_peft as TRL does: it brings its own defaults, and when it is off the LoRA flags are void."""
    if values.get("use_peft") is False:
        return {name: value for name, value in values.items() if name not in LORA_FLAGS}
    if values.get("use_peft"):
        dropout = 0.0 if values.get("disable_dropout") else 0.05
        return {"lora_rank": 16, "lora_alpha": 32.0, "lora_dropout": dropout} | values
    return values


def listed(names: Names) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else names


def with_paths(values: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """The values, with this change to each name that may be a path."""
    paths = {name: values[name] for name in flags_with(Fact.PATH) if name in values}
    return values | {name: change(v) if isinstance(v, str) else [*map(change, v)] for name, v in paths.items()}


def flags_with(fact: Fact) -> tuple[str, ...]:
    """The names of the flags that have this fact, or any of these."""
    return tuple(name for name, flag in ALL_FLAGS.items() if flag.metadata["facts"] & fact)


FLAGS = flags_of(Settings)
ALL_FLAGS = FLAGS | FORWARDED
# Those that shape a new adapter.
LORA_FLAGS = ("lora_rank", *(name for name, flag in FLAGS.items() if flag.metadata["needs"] == "lora_rank"))
_EXCLUSIVE = (
    ("model_name_or_path", "config_name"),
    ("dataset_name", "train_file"),
    ("dataset_name", "data_dir"),
    ("source_column", "text_columns"),
    ("dataset_text_field", "source_column"),
    ("dataset_text_field", "target_column"),
    ("validation_split", "validation_file"),
    ("validation_split", "dataset_test_split"),
    ("bf16", "fp16"),
    ("torch_compile", "use_liger_kernel"),
    ("predict_with_generate", "prediction_loss_only"),
    ("add_tokens", "freeze_embeddings"),
    ("disable_dropout", "lora_dropout"),
)
