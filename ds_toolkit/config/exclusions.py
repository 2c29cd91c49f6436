"""List the flags and features that cannot be used together, each with a reason and a remedy.

The commands, the `Model` class, the planner, out-of-memory recovery and the manual all rely on these three tables:

- `EXCLUSIVE_FLAGS` has flags that contradict each other, such as --bf16 and --fp16. It is checked whenever a `Settings`
  object is made.
- `REQUIREMENTS` has flags that do nothing without another flag. It is checked once a command has filled in its
  defaults.
- `EXCLUSIONS` has features that conflict, such as LoRA and expert parallelism. It is checked when the strategy or the
  task is chosen, and whenever a `Job` is made. Code that finds another feature while setting up the model checks the
  table again.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from ds_toolkit.config.strategy import WHOLE_TENSOR_OPTIMIZERS, Strategy
from ds_toolkit.errors import UserError


class FlagValues(Protocol):
    """The methods and properties of `Settings` that the tables in this module use.

    This protocol replaces an import of `Settings`, which would be circular because `config.settings` imports this
    module.
    """

    def value(self, name: str) -> Any:
        """Return the value of the flag `name`."""

    @property
    def recomputes(self) -> bool:
        """Whether activation checkpointing is on."""

    @property
    def is_reentrant(self) -> bool:
        """Whether activation checkpointing uses torch's reentrant implementation."""


class Feature(NamedTuple):
    """A property of a job that may conflict with another property, such as ZeRO-3, LoRA or an encoder model.

    `is_on(settings, strategy)` returns whether a job has the feature. Some features, such as the kind of model, cannot
    be seen in the settings or the strategy. For those, `is_on` is None, and the code that detects the feature passes it
    to `require_compatible` or `refuse_conflicts`.
    """

    name: str
    is_on: Callable[[FlagValues, Strategy], object] | None = None


class Exclusion(NamedTuple):
    """A rule that `feature` cannot be used with any of `others`, with the reason and the advice to the user."""

    feature: Feature
    others: tuple[Feature, ...]
    reason: str
    remedy: str = "Give one of them."


def _flag(name: str, label: str = "") -> Feature:
    """Return a `Feature` that is on whenever the flag `name` is set."""
    return Feature(label or f"--{name}", lambda settings, _: settings.value(name))


def _training_flag(name: str) -> Feature:
    """Return a `Feature` that is on whenever the flag `name` is set, unless --do_train is false."""
    return Feature(f"--{name}", lambda settings, _: settings.value("do_train") is not False and settings.value(name))


def _flags(name: str, others: Iterable[str], reason: str) -> Exclusion:
    return Exclusion(_flag(name), tuple(map(_flag, others)), reason)


def _turns_checkpointing_off(settings: FlagValues, _: Strategy) -> bool:
    return {settings.value("activation_checkpointing"), settings.value("gradient_checkpointing")} - {None} == {False}


EXCLUSIVE_FLAGS = (
    _flags("model_name_or_path", ["config_name"], "each of them names the model"),
    _flags("dataset_name", ["train_file", "data_dir"], "each of them names the training rows"),
    _flags("source_column", ["text_columns"], "each of them names the input"),
    _flags("dataset_text_field", ["source_column", "target_column"], "a whole text has no separate input and answer"),
    _flags("validation_split", ["validation_file", "dataset_test_split"], "each of them names the validation rows"),
    _flags(
        "streaming",
        ["train_weights", "validation_split", "max_train_samples"],
        "the second needs the number of rows, which a stream does not know",
    ),
    _flags("streaming", ["dataset_name", "data_dir"], "a stream reads the files of --train_file, which may be a URL"),
    _flags("bf16", ["fp16"], "a run has one precision"),
    _flags("torch_compile", ["use_liger_kernel"], "each of them replaces the model's kernels"),
    _flags("predict_with_generate", ["prediction_loss_only"], "one turns generation on, and the other turns it off"),
    _flags("metrics", ["prediction_loss_only"], "one scores generated answers, and the other turns generation off"),
    _flags("add_tokens", ["freeze_embeddings"], "the new tokens' embeddings would never be trained"),
    _flags("disable_dropout", ["lora_dropout"], "one turns dropout off, and the other turns it on"),
    Exclusion(
        _flag("activation_offloading"),
        (Feature("--activation_checkpointing false", _turns_checkpointing_off),),
        "offloading needs activation checkpointing",
    ),
)

# For each flag, the flags that do nothing without it.
REQUIREMENTS = {
    "lora_rank": (
        *("lora_alpha", "lora_dropout", "lora_target_modules", "lora_target_parameters", "lora_modules_to_save"),
        *("use_dora", "use_rslora"),
    ),
    "train_file": ("streaming",),
    "do_predict": ("test_file", "max_predict_samples"),
    "dataset_name": ("dataset_config_name", "dataset_train_split", "dataset_test_split"),
    "resume_from_checkpoint": ("allow_changes",),
    "push_to_hub": ("hub_model_id", "hub_private_repo", "hub_revision"),
    "early_stopping_patience": ("early_stopping_threshold",),
}
# The flags that do nothing in a run without training, each with the advice to the user.
TRAINING_ONLY = {
    **dict.fromkeys(("train_weights", "validation_split", "early_stopping_patience", "push_to_hub"), "Drop it."),
    **dict.fromkeys(("loraplus_lr_ratio", "streaming"), "Drop it."),
    "lora_rank": "To evaluate an adapter, give it as --model_name_or_path.",
}
# The flags that describe a new adapter.
LORA_FLAGS = ("lora_rank", *REQUIREMENTS["lora_rank"])

SINGLE = Feature("--strategy single", lambda settings, _: settings.value("strategy") == "single")
STAGES = Feature("stages (mp, pipeline)", lambda _, strategy: strategy.has_stages)
TENSORS = Feature("tensor parallelism", lambda _, strategy: strategy.shards_tensors)
EXPERTS = Feature("--expert_parallel", lambda _, strategy: strategy.shards_experts)
SEQUENCE = Feature("--sequence_parallel", lambda _, strategy: strategy.splits_tokens)
ZERO = Feature("ZeRO", lambda _, strategy: strategy.uses_deepspeed)
ZERO_2 = Feature("ZeRO-2", lambda _, strategy: strategy.zero_stage == 2)
ZERO_3 = Feature("ZeRO-3", lambda _, strategy: strategy.shards_parameters)
OFFLOAD = Feature("offload", lambda _, strategy: strategy.offloads)
NVME = Feature("NVMe offload", lambda _, strategy: strategy.uses_nvme)
LORA = _flag("lora_rank", "LoRA")
FOUR_BITS = _flag("load_in_4bit")
WHOLE_TENSORS = Feature(
    "--optim adafactor, 8-bit or paged", lambda settings, _: settings.value("optim") in WHOLE_TENSOR_OPTIMIZERS
)
NOT_ADAMW = Feature("an --optim other than AdamW", lambda settings, _: not settings.value("optim").startswith("adamw"))
REENTRANT = Feature("use_reentrant", lambda settings, _: settings.recomputes and settings.is_reentrant)
COMPILE, LIGER, NEFTUNE = map(_training_flag, ("torch_compile", "use_liger_kernel", "neftune_noise_alpha"))
BALANCING, DORA, DROPOUT = map(_training_flag, ("router_aux_loss_coef", "use_dora", "lora_dropout"))
SECOND_MODEL = Feature(
    "a teacher or --reference_model",
    lambda settings, _: settings.value("teacher_model_name_or_path") or settings.value("reference_model"),
)
GRPO = Feature("grpo", lambda settings, _: settings.value("reward_funcs") or settings.value("environment_factory"))
ON_POLICY = _flag("lmbda", "on-policy distillation")
SHARING = _flag("share_prefixes")
SPLIT_ROWS = Feature("--long_rows split", lambda settings, _: settings.value("long_rows") == "split")
# This feature is off under --use_peft, which brings a dropout rate that the user did not ask for. A task without
# dropout turns that rate off instead of refusing it.
GIVEN_DROPOUT = Feature(
    "--lora_dropout", lambda settings, _: settings.value("lora_dropout") and not settings.value("use_peft")
)
LORA_PLUS, FILE_SCHEDULER = Feature("--loraplus_lr_ratio"), Feature('a "scheduler" in a DeepSpeed file')
EARLY_STOPPING, NO_EVALUATION = Feature("--early_stopping_patience"), Feature("--eval_strategy no")
IMAGES = Feature("images")
ALL_WEIGHTS = Feature("training without an adapter")
DECODER_TASK = Feature("causal_lm, preference tasks, distillation and grpo")
SEQ2SEQ = Feature("seq2seq")
OWN_PASS = Feature("embedding, speech_recognition, or a module of your own")
WHOLE_ROWS = Feature("any task but causal_lm, preference tasks, distillation and grpo")
TEXT_TASK = Feature("any task but causal_lm and dpo")
UNSPLIT_TASK = Feature("any task but causal_lm and distillation")
STREAMING = _flag("streaming")
UNSTREAMED_TASK = Feature("any task but causal_lm, seq2seq and distillation")
DETERMINISTIC_TASK = Feature("preference tasks, distillation and grpo")
DECODER, ENCODER, ENCODER_DECODER = map(Feature, ("a decoder", "an encoder", "an encoder-decoder"))
HYBRID = Feature("a model with recurrent layers")
CLASSIFIES = Feature("classification, reranking and reward")
NO_CLASSIFIER = Feature("a model without a class for sequence classification")
TAGS = Feature("token_classification")
NO_TOKEN_CLASSIFIER = Feature("a model without a class for token classification")
SPEECH_TASK, NON_SPEECH_TASK = Feature("speech_recognition"), Feature("any task but speech_recognition")
WHISPER, NOT_WHISPER = Feature("a Whisper model"), Feature("any model but Whisper")
DENSE = Feature("a model without experts")
NO_TENSOR_PLAN = Feature("a model without `base_model_tp_plan`")
TOWER_PER_IMAGE = Feature("a model that runs its vision tower once for each image")
CHECKPOINT_BASE = Feature("a checkpoint as the base model")
ALL_REDUCE_FETCH = Feature('"stage3_use_all_reduce_for_fetch_params" in a DeepSpeed file')

_ZERO_3_INSTEAD, _KEEP_ONE = "Drop it, or use --strategy zero3.", "Keep one of the two."
_ONE_DEVICE = "Drop --sequence_parallel. --activation_offloading and --tiled_mlp make room for long rows on one device."
EXCLUSIONS = (
    Exclusion(
        WHISPER, (NON_SPEECH_TASK,), "its encoder reads audio, and not text", "Drop --task, or use another model."
    ),
    Exclusion(SPEECH_TASK, (NOT_WHISPER,), "that task is built for Whisper's family", "Use openai/whisper-small, say."),
    Exclusion(
        DECODER_TASK,
        (ENCODER,),
        "an encoder sees later tokens, so it cannot generate text or score it token by token",
        "Use a decoder, or a task such as classification.",
    ),
    Exclusion(
        DECODER_TASK,
        (ENCODER_DECODER,),
        "that task reads a prompt and its answer as one sequence",
        "Use a decoder, or --task seq2seq.",
    ),
    Exclusion(
        SEQ2SEQ,
        (DECODER, ENCODER),
        "that task needs an encoder and a decoder",
        "Drop --task, or use a model such as T5.",
    ),
    Exclusion(CLASSIFIES, (NO_CLASSIFIER,), "transformers has no such head for it", "Use another model."),
    Exclusion(TAGS, (NO_TOKEN_CLASSIFIER,), "transformers has no such head for it", "Use another model."),
    Exclusion(IMAGES, (TEXT_TASK,), "that task reads text only", "Use a decoder, with --task causal_lm or dpo."),
    Exclusion(
        SPLIT_ROWS, (UNSPLIT_TASK,), "a row of that task cannot be learnt in pieces", "Use --long_rows cut or drop."
    ),
    Exclusion(
        STREAMING,
        (UNSTREAMED_TASK, IMAGES),
        "only rows of text that are learnt token by token are streamed",
        "Drop --streaming.",
    ),
    Exclusion(
        DETERMINISTIC_TASK,
        (GIVEN_DROPOUT, _flag("neftune_noise_alpha")),
        "that task compares outputs, and random noise would make them differ",
        "Drop --lora_dropout and --neftune_noise_alpha.",
    ),
    Exclusion(EARLY_STOPPING, (NO_EVALUATION,), "early stopping counts evaluations", "Drop --eval_strategy no."),
    Exclusion(
        LORA_PLUS,
        (FILE_SCHEDULER,),
        "that scheduler gives all weights one rate",
        'Remove the "scheduler", and use --lr_scheduler_type.',
    ),
    Exclusion(
        SINGLE,
        (STAGES, TENSORS, EXPERTS),
        "that strategy keeps the model on one device",
        "Drop --strategy single, or the flags that split the model.",
    ),
    Exclusion(
        OWN_PASS,
        (STAGES, TENSORS, EXPERTS),
        "these strategies split the standard forward pass of a model with a head, and that task does not use it",
        "Use --strategy zero3 alone, which also shards the model.",
    ),
    Exclusion(
        SEQUENCE,
        (WHOLE_ROWS,),
        "sequence parallelism supports only causal_lm, preference tasks, distillation and grpo",
        _ONE_DEVICE,
    ),
    Exclusion(
        SHARING,
        (WHOLE_ROWS,),
        "prefix sharing supports only causal_lm, preference tasks, distillation and grpo",
        "Drop the flag.",
    ),
    Exclusion(
        SEQUENCE,
        (HYBRID,),
        "a recurrent layer passes its state from token to token, so a row cannot be split over ranks",
        _ONE_DEVICE,
    ),
    Exclusion(
        TENSORS,
        (NO_TENSOR_PLAN,),
        "transformers has no tensor-parallel plan for it",
        "Use --strategy pipeline or zero3.",
    ),
    Exclusion(EXPERTS, (DENSE,), "it has no experts to divide", "Drop --expert_parallel."),
    Exclusion(
        FOUR_BITS,
        (ALL_WEIGHTS,),
        "weights in 4 bits cannot be trained, only an adapter on them",
        "Add --lora_rank 16, or train the model unquantised.",
    ),
    *(
        Exclusion(
            kernels,
            (STAGES, TENSORS, EXPERTS),
            "compiled and Liger kernels need whole blocks on every device",
            _ZERO_3_INSTEAD,
        )
        for kernels in (COMPILE, LIGER)
    ),
    Exclusion(
        TENSORS,
        (STAGES,),
        "DeepSpeed's AutoTP replaces the process grid that its pipeline engine needs",
        _KEEP_ONE,
    ),
    Exclusion(
        STAGES,
        (ZERO_2, ZERO_3, OFFLOAD),
        "a stage adds up the gradients of many micro-batches and shares those of tied weights, so it must keep them "
        "whole",
        "Use ZeRO stage 1, without offload.",
    ),
    Exclusion(
        TENSORS,
        (ZERO_3, OFFLOAD),
        "AutoTP's shards must stay on their devices",
        "Use ZeRO stage 1 or 2, without offload.",
    ),
    Exclusion(
        TENSORS,
        (DORA, FOUR_BITS),
        "DoRA's norms and 4-bit scales are computed over a whole weight, which tensor parallelism splits",
        "Use --strategy zero3.",
    ),
    Exclusion(
        EXPERTS,
        (STAGES, TENSORS),
        "expert parallelism needs each rank to run the whole model, apart from the experts",
        _KEEP_ONE,
    ),
    Exclusion(
        SEQUENCE, (STAGES, TENSORS, EXPERTS), "sequence parallelism needs each rank to run the whole model", _KEEP_ONE
    ),
    Exclusion(
        SEQUENCE,
        (GRPO, ON_POLICY, BALANCING, NEFTUNE),
        "sampling, the balancing loss and NEFTune each need all of a micro-batch's tokens on one rank",
        _KEEP_ONE,
    ),
    Exclusion(
        _flag("tiled_mlp"),
        (COMPILE, EXPERTS, BALANCING),
        "tiling runs an MLP on one slice of the tokens at a time, and the other feature needs all tokens at once",
        _KEEP_ONE,
    ),
    Exclusion(
        _training_flag("selective_checkpointing"),
        (LIGER,),
        "Liger's kernels overwrite the results of matrix products, which selective checkpointing keeps",
        _KEEP_ONE,
    ),
    Exclusion(
        SECOND_MODEL,
        (TENSORS, EXPERTS, NVME),
        "that job loads two models, and DeepSpeed supports this strategy for only one model in a process",
        "Use --strategy zero3 or zero3-offload.",
    ),
    Exclusion(
        GRPO,
        (STAGES, TENSORS, EXPERTS, NVME),
        "each rank generates text independently, which rules out model parallelism and weights on NVMe",
        "Use ddp, or ZeRO with or without offload to the host.",
    ),
    Exclusion(
        ON_POLICY,
        (STAGES,),
        "each rank generates text independently, which rules out model parallelism",
        "Use ddp, or ZeRO with or without offload to the host.",
    ),
    Exclusion(
        IMAGES,
        (STAGES, TENSORS, EXPERTS, SEQUENCE),
        "that strategy splits only the language model, and cannot feed it the vision tower's output",
        "Use ddp, or ZeRO with or without offload.",
    ),
    Exclusion(
        IMAGES,
        (BALANCING,),
        "the load-balancing loss supports only rows of text",
        "Set --router_aux_loss_coef to 0.",
    ),
    Exclusion(
        NEFTUNE, (STAGES,), "NEFTune's noise is not applied in a model that is split into stages", _ZERO_3_INSTEAD
    ),
    Exclusion(
        BALANCING,
        (STAGES,),
        "the load-balancing loss needs the routers of all blocks, and a stage has only some blocks",
        "Set --router_aux_loss_coef to 0, or use --strategy zero3.",
    ),
    Exclusion(
        BALANCING,
        (COMPILE, REENTRANT),
        "the load-balancing loss needs gradients for the routers' logits, which compiled or reentrant blocks lose",
        "Set --router_aux_loss_coef to 0, or drop the other option.",
    ),
    Exclusion(
        _training_flag("lora_target_parameters"),
        (DORA, DROPOUT),
        "peft adds that adapter directly to the weight, whereas DoRA and dropout need the layer's input",
        "Drop one.",
    ),
    Exclusion(
        WHOLE_TENSORS,
        (ZERO,),
        "that optimizer needs whole tensors and ZeRO gives it shards, so the result would depend on the sharding",
        "ZeRO already divides the optimizer's state among the ranks: drop --optim, or use --strategy ddp.",
    ),
    Exclusion(NOT_ADAMW, (NVME,), "DeepSpeed swaps only Adam's state to NVMe", "Drop --optim, or use zero3-offload."),
    Exclusion(
        ZERO_3,
        (TOWER_PER_IMAGE,),
        "every call of the tower gathers weights from all ranks, so ranks with unequal numbers of images would hang",
        "Use --strategy zero2.",
    ),
    Exclusion(
        LORA,
        (CHECKPOINT_BASE,),
        "a saved adapter refers to its base model, which must be a model folder or a hub name",
        "Run `ds-toolkit export` on the checkpoint first.",
    ),
    Exclusion(
        FOUR_BITS,
        (ALL_REDUCE_FETCH,),
        "that key gathers weights by summing them, which corrupts 4-bit weights",
        "Remove the key.",
    ),
)


def conflicts(
    features: Collection[Feature], table: Iterable[Exclusion] = EXCLUSIONS
) -> Iterator[tuple[Exclusion, Feature]]:
    """Yield `(rule, other)` for each pair of `features` that a rule in `table` forbids.

    The two conflicting features are `rule.feature` and `other`.
    """
    return ((row, other) for row in table if row.feature in features for other in row.others if other in features)


def _enabled(table: Iterable[Exclusion], settings: FlagValues, strategy: Strategy) -> dict[Feature, str]:
    """Find the features in `table` that the settings and the strategy turn on, and map each to its name."""
    features = (feature for row in table for feature in (row.feature, *row.others))
    return {feature: feature.name for feature in features if feature.is_on and feature.is_on(settings, strategy)}


def refuse_exclusive_flags(settings: FlagValues) -> None:
    """Refuse a pair of flags that contradict each other in every job, such as --bf16 and --fp16."""
    if found := next(conflicts(_enabled(EXCLUSIVE_FLAGS, settings, Strategy()), EXCLUSIVE_FLAGS), None):
        row, other = found
        raise UserError(f"{row.feature.name} and {other.name} exclude each other: {row.reason}. {row.remedy}")


def lone_flags(settings: FlagValues) -> dict[str, str]:
    """Find the flags that are set without a flag that they require, such as --use_dora without --lora_rank.

    The result maps each such flag's name to the name of the missing flag.
    """
    missing = {required: names for required, names in REQUIREMENTS.items() if not settings.value(required)}
    return {name: required for required, names in missing.items() for name in names if settings.value(name)}


def refuse_idle_flags(settings: FlagValues) -> None:
    """Refuse a flag that would do nothing, because another flag is missing or the run does not train."""
    if lone := lone_flags(settings):
        name, required = next(iter(lone.items()))
        raise UserError(f"--{name} does nothing without --{required}. Add that, or drop --{name}.")
    if not settings.value("do_train") and (idle := next(filter(settings.value, TRAINING_ONLY), None)):
        raise UserError(f"--{idle} is for training, and this run has none. {TRAINING_ONLY[idle]}")


def refuse_conflicts(features: Mapping[Feature, str]) -> None:
    """Refuse features that exclude each other.

    `features` maps each feature to the name that the error message uses for it, such as "a llama model".
    """
    if found := next(conflicts(features), None):
        row, other = found
        raise UserError(
            f"A job cannot have both {features[row.feature]} and {features[other]}: {row.reason}. {row.remedy}"
        )


def require_compatible(settings: FlagValues, implied: Mapping[Feature, str], strategy: Strategy | None = None) -> None:
    """Refuse a job that has two features which cannot be used together, according to `EXCLUSIONS`.

    Most features are detected from the flags and the strategy. The caller passes any others in `implied`, such as the
    kind of model. `implied` maps each feature to the name that the error message uses for it.
    """
    refuse_conflicts({**implied, **_enabled(EXCLUSIONS, settings, strategy or Strategy())})
