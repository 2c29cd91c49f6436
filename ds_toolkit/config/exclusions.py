"""The features that exclude each other, with the reasons. A run, the planner and the manual all read this table."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import WHOLE_TENSOR_OPTIMIZERS, Strategy
from ds_toolkit.errors import UserError


class Feature(NamedTuple):
    """Something that a job may have: its name for users, and whether these settings and this strategy have it.

    One without `is_on` comes with the task, the model or the rows.
    """

    name: str
    is_on: Callable[[Settings, Strategy], object] | None = None


def _training_flag(name: str) -> Feature:
    return Feature(f"--{name}", lambda settings, _: settings.do_train is not False and settings.as_dict().get(name))


STAGES = Feature("stages (mp, pipeline)", lambda _, strategy: strategy.has_stages)
TENSORS = Feature("tensor parallelism", lambda _, strategy: strategy.shards_tensors)
EXPERTS = Feature("--expert_parallel", lambda _, strategy: strategy.shards_experts)
SEQUENCE = Feature("--sequence_parallel", lambda _, strategy: strategy.splits_tokens)
TILED_MLP = Feature("--tiled_mlp", lambda settings, _: settings.tiled_mlp)
ZERO = Feature("ZeRO", lambda _, strategy: strategy.uses_deepspeed)
ZERO_2 = Feature("ZeRO-2", lambda _, strategy: strategy.zero_stage == 2)
ZERO_3 = Feature("ZeRO-3", lambda _, strategy: strategy.shards_parameters)
OFFLOAD = Feature("offload", lambda _, strategy: strategy.offloads)
NVME = Feature("NVMe offload", lambda _, strategy: strategy.uses_nvme)
LORA = Feature("LoRA", lambda settings, _: settings.lora_rank)
FOUR_BITS = Feature("--load_in_4bit", lambda settings, _: settings.load_in_4bit)
WHOLE_TENSORS = Feature(
    "--optim adafactor, 8-bit or paged", lambda settings, _: settings.optim in WHOLE_TENSOR_OPTIMIZERS
)
NOT_ADAMW = Feature("an --optim other than AdamW", lambda settings, _: not settings.optim.startswith("adamw"))
REENTRANT = Feature("use_reentrant", lambda settings, _: settings.recomputes and settings.is_reentrant)
COMPILE, LIGER, NEFTUNE = map(_training_flag, ("torch_compile", "use_liger_kernel", "neftune_noise_alpha"))
BALANCING, DORA, DROPOUT = map(_training_flag, ("router_aux_loss_coef", "use_dora", "lora_dropout"))
SECOND_MODEL = Feature(
    "a teacher or --reference_model",
    lambda settings, _: settings.teacher_model_name_or_path or settings.reference_model,
)
GRPO = Feature("grpo", lambda settings, _: settings.reward_funcs)
EXPERT_LORA = _training_flag("lora_target_parameters")
SHARING = Feature("--share_prefixes", lambda settings, _: settings.share_prefixes)
IMAGES = Feature("images")
ALL_WEIGHTS = Feature("training without an adapter")
DECODER_TASK = Feature("causal_lm, preference tasks, distillation and grpo")
SEQ2SEQ = Feature("seq2seq")
OWN_PASS = Feature("embedding, or a module of your own")
WHOLE_ROWS = Feature("seq2seq, classification and embedding")
TEXT_TASK = Feature("any task but causal_lm and dpo")
DECODER, ENCODER, ENCODER_DECODER = map(Feature, ("a decoder", "an encoder", "an encoder-decoder"))
HYBRID = Feature("a model with recurrent layers")
CLASSIFIES = Feature("classification and reward")
NO_CLASSIFIER = Feature("a model without a class for sequence classification")
DENSE = Feature("a model without experts")
NO_TENSOR_PLAN = Feature("a model without `base_model_tp_plan`")


class Exclusion(NamedTuple):
    """A feature, those that it does not go with, why not, and what to do."""

    feature: Feature
    others: tuple[Feature, ...]
    reason: str
    remedy: str


_ZERO_3_INSTEAD, _KEEP_ONE = "Drop it, or use --strategy zero3.", "Keep one of the two."
_ONE_DEVICE = "Drop --sequence_parallel. --activation_offloading and --tiled_mlp make room for long rows on one device."
EXCLUSIONS = (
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
    Exclusion(IMAGES, (TEXT_TASK,), "that task reads text only", "Use a decoder, with --task causal_lm or dpo."),
    Exclusion(
        OWN_PASS,
        (STAGES, TENSORS, EXPERTS),
        "these split the forward pass of a model with a head, and that task runs a pass of its own",
        "Use --strategy zero3 alone, which shards it as well.",
    ),
    Exclusion(SEQUENCE, (WHOLE_ROWS,), "it is for decoders that learn tokens or preferences", _ONE_DEVICE),
    Exclusion(SHARING, (WHOLE_ROWS,), "it is for decoders that learn tokens or preferences", "Drop the flag."),
    Exclusion(SEQUENCE, (HYBRID,), "a layer's state runs along the whole row", _ONE_DEVICE),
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
        Exclusion(each, (STAGES, TENSORS, EXPERTS), "it needs whole blocks on every device", _ZERO_3_INSTEAD)
        for each in (COMPILE, LIGER)
    ),
    Exclusion(
        TENSORS,
        (STAGES,),
        "DeepSpeed's AutoTP replaces the process grid that its pipeline engine stands on",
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
        LORA,
        (EXPERTS,),
        "DeepSpeed does not divide an adapter's layers that way",
        "Train the whole model, or use --strategy zero3 alone.",
    ),
    Exclusion(TENSORS, (DORA, FOUR_BITS), "their norms and scales span a whole weight", "Use --strategy zero3."),
    Exclusion(EXPERTS, (STAGES, TENSORS), "experts are divided among whole replicas", _KEEP_ONE),
    Exclusion(SEQUENCE, (STAGES, TENSORS, EXPERTS), "each rank runs the whole model on its tokens", _KEEP_ONE),
    Exclusion(SEQUENCE, (GRPO, BALANCING, NEFTUNE), "these need all of a micro-batch's tokens on one rank", _KEEP_ONE),
    Exclusion(
        TILED_MLP,
        (COMPILE, EXPERTS, BALANCING),
        "a compiled block, the exchange among experts and the routers' loss each take all tokens at once",
        _KEEP_ONE,
    ),
    Exclusion(
        SECOND_MODEL,
        (TENSORS, EXPERTS, NVME),
        "DeepSpeed keeps the state of these for one model in a process",
        "Use --strategy zero3 or zero3-offload.",
    ),
    Exclusion(
        GRPO,
        (STAGES, TENSORS, EXPERTS, NVME),
        "each rank samples at its own pace, from weights that are in memory",
        "Use ddp, or ZeRO with or without offload to the host.",
    ),
    Exclusion(
        IMAGES,
        (STAGES, TENSORS, EXPERTS, SEQUENCE),
        "these split the language model's work, and an image's features enter it from outside",
        "Use ddp, or ZeRO with or without offload.",
    ),
    Exclusion(IMAGES, (BALANCING,), "the count of each expert's tokens knows of text only", "Set that to 0."),
    Exclusion(NEFTUNE, (STAGES,), "its noise does not reach across stages", _ZERO_3_INSTEAD),
    Exclusion(
        BALANCING,
        (STAGES,),
        "the balancing loss spans the routers of all blocks",
        "Set it to 0, or use --strategy zero3.",
    ),
    Exclusion(
        BALANCING,
        (COMPILE, REENTRANT),
        "the routers' logits must leave their blocks with their gradients",
        "Set it to 0, or drop the other.",
    ),
    Exclusion(
        EXPERT_LORA, (DORA, DROPOUT), "peft adds that adapter to the weight, and never sees its input", "Drop one."
    ),
    Exclusion(
        WHOLE_TENSORS,
        (ZERO,),
        "it looks at whole tensors, which ZeRO cuts up, so the result would depend on the sharding",
        "ZeRO already divides the optimizer's state among the ranks: drop --optim, or use --strategy ddp.",
    ),
    Exclusion(NOT_ADAMW, (NVME,), "only Adam's state is swapped", "Drop --optim, or use zero3-offload."),
)


def conflicts(features: Collection[Feature]) -> Iterator[tuple[Exclusion, Feature]]:
    """Each exclusion that these features break, with the other feature that it names."""
    for each in EXCLUSIONS:
        if each.feature in features:
            yield from ((each, other) for other in each.others if other in features)


def refuse_conflicts(features: Mapping[Feature, str]) -> None:
    """Refuse features that exclude each other. Each comes with what the user knows it as, such as a model's kind."""
    for each, other in conflicts(features):
        raise UserError(
            f"A job cannot have both {features[each.feature]} and {features[other]}: {each.reason}. {each.remedy}"
        )


def require_compatible(settings: Settings, implied: Mapping[Feature, str], strategy: Strategy | None = None) -> None:
    """Refuse conflicts among what the flags turn on, and the `implied` features of the task, model and rows."""
    listed = (feature for each in EXCLUSIONS for feature in (each.feature, *each.others))
    flagged = {each: each.name for each in listed if each.is_on and each.is_on(settings, strategy or Strategy())}
    refuse_conflicts({**implied, **flagged})


def as_markdown() -> str:
    """The table as the manual has it."""
    rows = [(each.feature.name, ", ".join(other.name for other in each.others), each.reason) for each in EXCLUSIONS]
    return "".join(f"| {' | '.join(row)} |\n" for row in [("This", "does not go with", "since"), ("---",) * 3, *rows])
