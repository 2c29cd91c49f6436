"""Every setting of a run, with its type, default and help. Importing this does not import torch."""

import math
import re
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.config.trainer_flags import FORWARDED
from ds_toolkit.errors import UserError

Precision = Literal["fp32", "bf16", "fp16"]
Problem = Literal["single_label_classification", "multi_label_classification", "regression"]
EmbeddingLoss = Literal["softmax", "cosine", "in_batch"]
Pooling = Literal["mean", "cls", "max", "lasttoken"]


def parse_size(text: str, flag: str) -> int:
    """Device memory is sold in binary units under either name."""
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])i?B?", text.strip(), re.IGNORECASE)
    if not size or not float(size[1]):
        raise UserError(f"{flag} is {text!r}. Give a size with its unit, such as 24GB.")
    return int(float(size[1]) * 1024 ** (2 + "MGT".index(size[2].upper())))


def _flag(default: Any, group: str, text: str, at_least: float | None = None) -> Any:
    return field(default=default, metadata={"group": group, "help": text, "at_least": at_least})


@dataclass(frozen=True)
class Settings:
    model_name_or_path: str | None = _flag(None, "model", "hub name, model folder or LoRA adapter folder")
    config_name: str | None = _flag(None, "model", "instead of a model: a config to fill with random weights")
    tokenizer_name: str | None = _flag(None, "model", "hub name or folder (default: the model's)")
    trust_remote_code: bool = _flag(False, "model", "run code that comes with the model")
    attn_implementation: str | None = _flag(None, "model", "sdpa, eager, flash_attention_2, ...")
    add_tokens: list[str] | None = _flag(None, "model", "tokens to add to the vocabulary")
    freeze_embeddings: bool = _flag(False, "model", "do not train token and position embeddings")
    disable_dropout: bool = _flag(False, "model", "set every dropout rate in the model's config to zero")
    lora_rank: int = _flag(0, "model", "train a LoRA adapter of this rank instead of the whole model", 0)
    lora_alpha: float | None = _flag(None, "model", "LoRA scale (default: twice the rank)", 0)
    lora_dropout: float = _flag(0.0, "model", "dropout on the adapter's input", 0)
    lora_target_modules: list[str] | None = _flag(None, "model", "default: every linear layer but the head")

    task: str | None = _flag(None, "data", "a task's name or .py file (default: inferred from the model and columns)")
    train_file: str | None = _flag(None, "data", "a file, a folder or a pattern: JSON, CSV, Parquet, text, ...")
    validation_file: str | None = _flag(None, "data", "rows to evaluate on")
    test_file: str | None = _flag(None, "data", "rows for --do_predict")
    data_dir: str | None = _flag(None, "data", "a folder whose files are named train, val and test")
    dataset_name: str | None = _flag(None, "data", "a `datasets` name or saved folder, instead of files")
    dataset_config_name: str | None = _flag(None, "data", "the dataset's configuration")
    source_column: str | None = _flag(None, "data", "the input column, where it is not recognised")
    target_column: str | None = _flag(None, "data", "the answer or label column, where it is not recognised")
    source_prefix: str = _flag("", "data", "text put before every source, such as 'summarize: '")
    task_params: str | None = _flag(None, "data", "take the prefix from this entry of the model's task_specific_params")
    source_lang: str | None = _flag(None, "data", "translation: the source language's code")
    target_lang: str | None = _flag(None, "data", "translation: the target language's code")
    chat_template: str | None = _flag(None, "data", "a Jinja file to use as the tokenizer's chat template")
    max_length: int | None = _flag(None, "data", "tokens kept of a row or source (default: the model's, to 2048)", 2)
    max_target_length: int | None = _flag(None, "data", "seq2seq: tokens kept of a target (default: 256)", 2)
    max_train_samples: int | None = _flag(None, "data", "use the first N training rows", 1)
    max_eval_samples: int | None = _flag(None, "data", "use the first N validation rows", 1)
    max_predict_samples: int | None = _flag(None, "data", "use the first N test rows", 1)
    encoding: str | None = _flag(None, "data", "of text files that are not Unicode, such as cp1251")
    quoting: bool | None = _flag(None, "data", "whether quotes in a table enclose cells (default: as the file shows)")
    skip_bad_rows: bool = _flag(False, "data", "count and leave out rows that cannot be read, instead of stopping")
    preprocessing_num_workers: int | None = _flag(None, "data", "processes that tokenise (default: the cores)", 1)
    dry_run: bool = _flag(False, "data", "show rows as the model will see them, and stop")

    text_columns: list[str] | None = _flag(None, "labels", "a row's texts, where they are not recognised")
    problem_type: Problem | None = _flag(None, "labels", "classification (default: inferred from the labels)")
    label_separator: str | None = _flag(None, "labels", "classification: what stands between a cell's labels")
    embedding_loss: EmbeddingLoss | None = _flag(None, "labels", "default: softmax for classes, cosine for scores")
    similarity_scale: float = _flag(20.0, "labels", "in_batch: the factor from cosines to logits", 0)
    pooling: Pooling | None = _flag(None, "labels", "embedding, from a plain model (default: mean, or lasttoken)")

    strategy: str | None = _flag(None, "devices", f"{', '.join(PRESETS)}, or auto (the default)")
    deepspeed: str | None = _flag(None, "devices", "a DeepSpeed JSON file; it implies the strategy")
    devices: int | None = _flag(None, "devices", "start this many ranks here; not needed under a launcher", 1)
    pipeline_stages: int | None = _flag(None, "devices", "mp, pipeline: devices per replica (default: all)", 1)
    tensor_parallel: int | None = _flag(None, "devices", "tp: devices per replica (default: all)", 1)
    device_map: str | None = _flag(None, "devices", "mp, pipeline: each device's layers, as JSON or its file")
    use_cpu: bool = _flag(False, "devices", "use CPU ranks even where there are GPUs")
    bf16: bool | None = _flag(None, "devices", "default: on where the GPU has it natively")
    fp16: bool | None = _flag(None, "devices", "half precision with loss scaling, for older GPUs")
    torch_compile: bool = _flag(False, "devices", "train with each block compiled, once for all lengths")
    use_liger_kernel: bool = _flag(False, "devices", "GPUs: train with Liger's norm, rotary and MLP kernels")
    ddp_backend: Literal["nccl", "gloo"] | None = _flag(None, "devices", "gloo lets ranks share a GPU, for tests")
    memory_limit: str | None = _flag(None, "devices", "treat each device as one of this size, such as 8GB")
    nvme_path: str | None = _flag(None, "devices", "zero3-nvme: a folder on a fast disk (default: the output folder)")
    ddp_timeout: int = _flag(1800, "devices", "seconds that the ranks wait for one that hangs", 1)
    local_rank: int = _flag(-1, "devices", "passed by the deepspeed launcher")

    output_dir: str | None = _flag(None, "training", "default: a new folder under runs/")
    replace_run: bool = _flag(False, "training", "move an earlier run in --output_dir aside, instead of stopping")
    do_train: bool | None = _flag(None, "training", "default: when there are training rows")
    global_batch_size: int | None = _flag(
        None, "training", "rows per step (default: batch x accumulation x replicas)", 1
    )
    per_device_train_batch_size: int = _flag(8, "training", "a micro-batch holds this many longest rows' tokens", 1)
    gradient_accumulation_steps: int = _flag(1, "training", "a factor of the default global batch", 1)
    optim: str = _flag("adamw_torch_fused", "training", "as in transformers")
    label_smoothing_factor: float = _flag(0.0, "training", "applies to training; evaluation loss is unsmoothed", 0)
    seed: int = _flag(42, "training", "seeds new weights, dropout and the order of rows", 0)
    data_seed: int | None = _flag(None, "training", "seeds the order of rows alone", 0)
    train_sampling_strategy: Literal["random", "sequential"] = _flag("random", "training", "the order of rows")
    dataloader_drop_last: bool = _flag(False, "training", "leave out an epoch's last, short step")
    logging_steps: float = _flag(10, "training", "log every N steps, or every fraction of the run", 0)
    resume_from_checkpoint: str | None = _flag(None, "training", "a checkpoint folder, or 'latest'")
    allow_changes: bool = _flag(False, "training", "resume even with other data, global batch or hyperparameters")

    do_eval: bool | None = _flag(None, "evaluation", "default: when there are validation rows")
    do_predict: bool = _flag(False, "evaluation", "write predictions.jsonl for the test rows")
    per_device_eval_batch_size: int = _flag(8, "evaluation", "as for training; rows per batch in generation", 1)
    predict_with_generate: bool | None = _flag(None, "evaluation", "score ROUGE and BLEU (default: on for seq2seq)")
    prediction_loss_only: bool = _flag(False, "evaluation", "the same as --predict_with_generate false")
    generation_max_length: int | None = _flag(None, "evaluation", "new tokens (default: --max_target_length)", 1)
    generation_num_beams: int | None = _flag(None, "evaluation", "default: the model's generation config", 1)
    generation_config: str | None = _flag(None, "evaluation", "a generation config's file, folder or hub name")
    sample_prompt: str | None = _flag(None, "evaluation", "show the answer to this before and after training")
    sample_every: int | None = _flag(None, "evaluation", "and every N steps (default prompt: the first row's)", 1)

    # Values for the fields in `trainer_flags.FORWARDED`.
    forwarded: dict[str, Any] = field(default_factory=dict)
    # What the user set, as opposed to defaults: a DeepSpeed file may override only the latter.
    given: frozenset[str] = frozenset()

    @classmethod
    def of(cls, values: dict[str, Any]) -> "Settings":
        return cls(given=frozenset(values)).updated(values)

    def updated(self, values: dict[str, Any]) -> "Settings":
        own = {name: value for name, value in values.items() if name not in FORWARDED}
        forwarded = {name: value for name, value in values.items() if name in FORWARDED}
        return replace(self, **own, forwarded=self.forwarded | forwarded)

    def with_defaults(self, values: dict[str, Any]) -> "Settings":
        return self.updated({name: value for name, value in values.items() if name not in self.given})

    def with_precision(self, has_fast_bf16: bool) -> "Settings":
        return replace(self, bf16=has_fast_bf16 and not self.fp16) if self.bf16 is None else self

    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FLAGS} | self.forwarded

    @property
    def has_training_rows(self) -> bool:
        return bool(self.train_file or self.dataset_name or self.data_dir)

    @property
    def precision(self) -> Precision:
        return "fp16" if self.fp16 else "bf16" if self.bf16 else "fp32"

    @property
    def kernel_flag(self) -> str | None:
        """The flag that replaces the model's own kernels in training, if one is given."""
        return "--torch_compile" if self.torch_compile else "--use_liger_kernel" if self.use_liger_kernel else None

    @property
    def recomputes(self) -> bool:
        return any(self.forwarded.get(f"{name}_checkpointing") for name in ("activation", "gradient"))

    @property
    def _recomputing_options(self) -> dict[str, Any]:
        given = (self.forwarded.get(f"{name}_checkpointing_kwargs") for name in ("activation", "gradient"))
        return next(filter(None, given), {})

    @property
    def recomputed_every(self) -> int:
        """One block in so many is recomputed, or none."""
        return int(self._recomputing_options.get("every_n_layers", 1)) * self.recomputes

    @property
    def ddp_keeps_buckets(self) -> bool:
        """DDP regroups them after a step, unless it looks for unused parameters; reentrant passes forbid that."""
        is_reentrant = self._recomputing_options.get("use_reentrant")
        return bool(self.forwarded.get("ddp_find_unused_parameters", not is_reentrant))

    @property
    def memory_limit_bytes(self) -> int | None:
        return None if self.memory_limit is None else parse_size(self.memory_limit, "--memory_limit")

    def __post_init__(self) -> None:
        if self.memory_limit is not None:
            parse_size(self.memory_limit, "--memory_limit")
        for name, value in self.as_dict().items():
            least = FLAGS[name].metadata["at_least"] if name in FLAGS else _FORWARDED_AT_LEAST.get(name)
            if least is not None and value is not None and not least <= value < math.inf:
                raise UserError(f"--{name} is {value}. Give a number of at least {least}.")
            if name in _BELOW and value is not None and value >= _BELOW[name]:
                raise UserError(f"--{name} is {value}. Give a number below {_BELOW[name]}.")
        if type(every := self._recomputing_options.get("every_n_layers", 1)) is not int or every < 1:
            raise UserError(
                f"every_n_layers is {every!r} in --activation_checkpointing_kwargs. Give a whole number of at least 1."
            )
        for first, second in _EXCLUSIVE:
            if getattr(self, first) and getattr(self, second):
                raise UserError(f"--{first} and --{second} exclude each other. Give one of them.")


FLAGS = {flag.name: flag for flag in fields(Settings) if flag.metadata}

_FORWARDED_AT_LEAST = dict.fromkeys(
    (
        "num_train_epochs",
        "learning_rate",
        "warmup_steps",
        "weight_decay",
        "adam_beta1",
        "adam_beta2",
        "adam_epsilon",
        "max_grad_norm",
        "eval_steps",
        "save_steps",
        "dataloader_num_workers",
    ),
    0,
)
_BELOW = {"label_smoothing_factor": 1, "lora_dropout": 1, "adam_beta1": 1, "adam_beta2": 1, "seed": 2**31}
_EXCLUSIVE = (
    ("model_name_or_path", "config_name"),
    ("dataset_name", "train_file"),
    ("dataset_name", "data_dir"),
    ("source_column", "text_columns"),
    ("bf16", "fp16"),
    ("torch_compile", "use_liger_kernel"),
    ("predict_with_generate", "prediction_loss_only"),
    ("add_tokens", "freeze_embeddings"),
    ("disable_dropout", "lora_dropout"),
)
