"""The toolkit's own flags, in the groups that --help shows. A module that needs only one group takes that."""

from dataclasses import dataclass
from typing import Any, Literal

from ds_toolkit.config.facts import (
    CHECKED,
    FIXED,
    FORMAT,
    FULL_RUN,
    GENERATE,
    MACHINE,
    PATH,
    PER_CALL,
    TOKENS,
    TRACE,
    flag,
)
from ds_toolkit.config.strategy import PRESETS

Problem = Literal["single_label_classification", "multi_label_classification", "regression"]
EmbeddingLoss = Literal["softmax", "cosine", "in_batch"]
Pooling = Literal["mean", "cls", "max", "lasttoken"]
DpoLoss = Literal["sigmoid", "hinge", "ipo", "robust", "apo_zero", "apo_down"]
GrpoLoss = Literal["dapo", "grpo", "dr_grpo"]
Document = Literal["file", "paragraph", "line"]
# One name stays a string.
Names = list[str] | str | None


@dataclass(frozen=True)
class ModelSettings:
    """The model to load, and which of its weights to train."""

    model_name_or_path: str | None = flag(None, "hub name, model folder or LoRA adapter folder", GENERATE | PATH)
    config_name: str | None = flag(None, "instead of a model: a config to fill with random weights", PATH)
    tokenizer_name: str | None = flag(None, "hub name or folder (default: the model's)", GENERATE | PATH)
    trust_remote_code: bool = flag(False, "run code that comes with the model", GENERATE)
    attn_implementation: str | None = flag(None, "sdpa, eager, flash_attention_2, ...", GENERATE | TRACE)
    add_tokens: list[str] | None = flag(None, "tokens to add to the vocabulary", FIXED | TRACE)
    freeze_embeddings: bool = flag(False, "do not train token and position embeddings", FIXED | TRACE)
    disable_dropout: bool = flag(False, "set every dropout rate in the model's config to zero", CHECKED)
    load_in_4bit: bool | None = flag(
        None, "QLoRA: hold the frozen base in NF4 (default: as an adapter was trained)", GENERATE | FIXED
    )
    use_peft: bool | None = flag(None, "LoRA with TRL's defaults: rank 16, alpha 32, dropout 0.05")
    lora_rank: int = flag(0, "train a LoRA adapter of this rank instead of the whole model", FIXED | TRACE, at_least=0)
    lora_alpha: float | None = flag(None, "LoRA scale (default: twice the rank)", FIXED, at_least=0, needs="lora_rank")
    lora_dropout: float = flag(
        0.0, "dropout on the adapter's input", CHECKED | TRACE, at_least=0, below=1, needs="lora_rank"
    )
    lora_target_modules: list[str] | None = flag(
        None, "default: all-linear, every linear layer but the head", FIXED | TRACE, needs="lora_rank"
    )
    lora_target_parameters: list[str] | None = flag(
        None, "experts stored as one tensor, such as experts.down_proj", FIXED | TRACE, needs="lora_rank"
    )
    lora_modules_to_save: list[str] | None = flag(
        None, "layers to train whole beside the adapter, such as lm_head", FIXED | TRACE, needs="lora_rank"
    )
    use_dora: bool = flag(False, "DoRA: also learn each output's magnitude", FIXED | TRACE, needs="lora_rank")
    use_rslora: bool = flag(False, "scale by alpha / sqrt(rank), and not alpha / rank", FIXED, needs="lora_rank")


@dataclass(frozen=True)
class DataSettings:
    """The rows, and how they are read and tokenised."""

    task: str | None = flag(None, "a task's name or .py file (default: inferred from the model and columns)", CHECKED)
    train_file: Names = flag(None, "files, folders or patterns: JSON, CSV, Parquet, text, ...", PER_CALL | PATH)
    train_weights: list[float] | None = flag(None, "passes over each --train_file in an epoch (default: 1)", CHECKED)
    validation_file: Names = flag(None, "rows to evaluate on; several are scored apart too", FULL_RUN | PER_CALL)
    validation_split: float = flag(
        0.0, "instead: hold out this share, or number, of the training rows", FULL_RUN | CHECKED, at_least=0
    )
    test_file: str | None = flag(None, "rows for --do_predict", FULL_RUN | PER_CALL, needs="do_predict")
    data_dir: str | None = flag(None, "a folder whose files are named train, val and test", PER_CALL | PATH)
    dataset_name: str | None = flag(None, "a `datasets` name or saved folder, instead of files", PER_CALL | PATH)
    dataset_config_name: str | None = flag(None, "the dataset's configuration", PER_CALL, needs="dataset_name")
    dataset_train_split: str | None = flag(None, "such as train_sft or train[:20%]", PER_CALL, needs="dataset_name")
    dataset_test_split: str | None = flag(None, "the split to evaluate on", PER_CALL | FULL_RUN, needs="dataset_name")
    source_column: str | None = flag(None, "the input column, where it is not recognised", GENERATE)
    target_column: str | None = flag(None, "the answer or label column, where it is not recognised")
    dataset_text_field: str | None = flag(None, "instead: the column whose whole text is learnt")
    source_prefix: str = flag("", "text put before every source, such as 'summarize: '", GENERATE | TOKENS | FORMAT)
    task_params: str | None = flag(None, "take the prefix from this entry of the model's task_specific_params")
    source_lang: str | None = flag(None, "translation: the source language's code", GENERATE | TOKENS | FORMAT)
    target_lang: str | None = flag(None, "translation: the target language's code", GENERATE | TOKENS | FORMAT)
    apply_chat_template: bool | None = flag(
        None,
        "put sources and targets through the chat template (default: as the model was trained, or if it has one)",
        GENERATE | TOKENS | FORMAT,
    )
    system_prompt: str | None = flag(
        None, "text or @file: a system turn for rows without one; implies a chat", GENERATE | TOKENS | FORMAT
    )
    chat_template: str | None = flag(None, "Jinja, or its file, for the tokenizer's chat template", GENERATE | PATH)
    chat_template_kwargs: dict[str, Any] | None = flag(
        None, """its variables, such as '{"enable_thinking": false}'""", GENERATE | TOKENS | FORMAT
    )
    template_date: str | None = flag(None, "the date that a chat template writes (default: today)", GENERATE | TOKENS)
    train_on_inputs: bool = flag(False, "learn the prompts too, and not only the answers", TOKENS)
    assistant_only_loss: bool = flag(True, "false: learn the other turns of rows that are whole chats too", TOKENS)
    max_length: int | None = flag(
        None, "tokens kept of a row or source (default: all that the model has positions for)", GENERATE, at_least=2
    )
    max_target_length: int | None = flag(None, "seq2seq: tokens kept of a target (default: all)", at_least=2)
    long_rows: Literal["cut", "split", "drop"] | None = flag(
        None, "default: split documents, cut at a given --max_length, drop rows past the model's positions", TOKENS
    )
    document_per: Document | None = flag(None, "the rows of text files (default: lines of .txt, whole .md)", GENERATE)
    max_train_samples: int | None = flag(None, "use N rows of each training source", at_least=1)
    max_eval_samples: int | None = flag(None, "use N rows of each validation source", FULL_RUN, at_least=1)
    max_predict_samples: int | None = flag(None, "use N test rows", FULL_RUN, at_least=1, needs="do_predict")
    sample_rows: Literal["first", "random"] = flag("first", "the rows that those three take; random is seeded")
    encoding: str | None = flag(None, "of data files, such as cp1251 (default: detected)", GENERATE)
    quoting: bool | None = flag(None, "whether quotes in a table enclose cells (default: as the file shows)", GENERATE)
    skip_bad_rows: bool = flag(False, "count and leave out rows that cannot be read, instead of stopping", GENERATE)
    preprocessing_num_workers: int | None = flag(None, "processes that tokenise (default: the cores)", at_least=1)
    dry_run: bool = flag(False, "show rows as the model will see them, and stop", FULL_RUN | PER_CALL)
    text_columns: list[str] | None = flag(None, "a row's texts, where they are not recognised")


@dataclass(frozen=True)
class ImageSettings:
    """Rows with images, for vision-language models."""

    image_folder: str | None = flag(None, "where images' paths start (default: at their data file)", GENERATE | PATH)
    max_pixels: int | None = flag(
        None, "shrink larger images to this many pixels", GENERATE | TOKENS | FORMAT | CHECKED, at_least=1
    )
    processor_kwargs: dict[str, Any] | None = flag(
        None, """its options, such as '{"do_image_splitting": false}'""", GENERATE | TOKENS | CHECKED | TRACE
    )
    freeze_vision_tower: bool | None = flag(None, "default: in a run with images", FIXED | TRACE)
    freeze_projector: bool | None = flag(None, "default: in a run with images and LoRA", FIXED | TRACE)


@dataclass(frozen=True)
class LabelSettings:
    """What classifiers and embedding models learn."""

    problem_type: Problem | None = flag(None, "classification (default: inferred from the labels)", CHECKED)
    label_separator: str | None = flag(None, "classification: what stands between a cell's labels")
    embedding_loss: EmbeddingLoss | None = flag(None, "default: softmax for classes, cosine for scores", CHECKED)
    similarity_scale: float = flag(20.0, "in_batch: the factor from cosines to logits", CHECKED, at_least=0)
    pooling: Pooling | None = flag(None, "embedding, from a plain model (default: mean, or lasttoken)", CHECKED)


@dataclass(frozen=True)
class PreferenceSettings:
    """Learning from preferences, or from a teacher."""

    beta: float | None = flag(
        None,
        "the scale of rewards (default: 0.1); grpo: the KL's weight (0); distillation: 0 is forward KL, 1 reverse",
        CHECKED | TRACE,
        at_least=0,
    )
    loss_type: Literal[DpoLoss, GrpoLoss] | None = flag(None, "default: sigmoid for dpo, dapo for grpo", CHECKED)
    sft_weight: float = flag(0.0, "dpo: the weight of a supervised loss on the chosen answers", CHECKED, at_least=0)
    reference_model: str | None = flag(None, "dpo, kto (default: the model that training starts from)", CHECKED | PATH)
    simpo_gamma: float = flag(0.5, "simpo: the margin that the rewards should reach", CHECKED, at_least=0)
    desirable_weight: float = flag(1.0, "kto: the weight of rows whose label is true", CHECKED, at_least=0)
    undesirable_weight: float = flag(1.0, "kto: the weight of rows whose label is false", CHECKED, at_least=0)
    center_rewards_coefficient: float = flag(0.0, "reward: the weight of a pull towards zero", CHECKED, at_least=0)
    teacher_model_name_or_path: str | None = flag(None, "distillation: the model to imitate", CHECKED | PATH | TRACE)
    temperature: float = flag(1.0, "distillation, grpo: divides the logits", CHECKED | TRACE, at_least=0)


@dataclass(frozen=True)
class GrpoSettings:
    """Learning from rewards for sampled completions (--task grpo)."""

    reward_funcs: list[str] | None = flag(
        None, "FILE.py:FUNCTION, a reward model, exact_match, final_number or regex:PATTERN", CHECKED
    )
    reward_weights: list[float] | None = flag(None, "one for each function (default: 1)", CHECKED)
    reward_timeout: float = flag(300.0, "seconds that a function may take for one group", at_least=0.001)
    num_generations: int = flag(8, "completions of each prompt", CHECKED, at_least=2)
    num_generations_eval: int | None = flag(None, "default: as in training", at_least=1)
    max_completion_length: int | None = flag(None, "tokens (default: 512)", CHECKED, at_least=1)
    top_p: float = flag(1.0, "sample from the likeliest tokens that have this much of the probability", CHECKED)
    num_iterations: int = flag(1, "optimizer steps on each set of completions", CHECKED, at_least=1)
    epsilon: float = flag(0.2, "how far a token's probability may move in those, as a share", CHECKED, at_least=0)
    epsilon_high: float | None = flag(None, "the same, upwards (default: --epsilon)", CHECKED, at_least=0)
    scale_rewards: Literal["group", "batch", "none"] = flag("group", "the spread that divides advantages", CHECKED)
    mask_truncated_completions: bool = flag(False, "learn nothing from completions that were cut off", CHECKED)
    ds3_gather_for_generation: bool | None = flag(
        None, "ZeRO-3: gather the model once for a step's sampling (default: where the plan has room)"
    )
    num_completions_to_print: int = flag(2, "shown with each logged step", at_least=0)


@dataclass(frozen=True)
class DeviceSettings:
    """The strategy, the devices and the precision."""

    strategy: str | None = flag(None, f"{', '.join(PRESETS)}, or auto (the default)", GENERATE)
    deepspeed: str | None = flag(None, "a DeepSpeed JSON file; it implies the strategy")
    devices: int | None = flag(
        None, "start this many ranks here; not needed under a launcher", GENERATE | MACHINE, at_least=1
    )
    pipeline_stages: int | None = flag(None, "mp, pipeline: devices per replica (default: all)", GENERATE, at_least=1)
    tensor_parallel: int | None = flag(None, "tp: devices per replica (default: all)", at_least=1)
    device_map: str | None = flag(None, "mp, pipeline: each device's layers, as JSON or its file", GENERATE)
    expert_parallel: int | None = flag(None, "divide a mixture's experts among this many ranks", at_least=1)
    sequence_parallel: int | None = flag(None, "split each micro-batch's tokens over this many ranks", at_least=1)
    tiled_mlp: bool | None = flag(None, "for long rows: compute each MLP a slice of tokens at a time")
    activation_offloading: bool | None = flag(
        None, "for long rows: recompute blocks, and keep their inputs on the host"
    )
    use_cpu: bool = flag(False, "use CPU ranks even where there are GPUs", GENERATE | MACHINE)
    bf16: bool | None = flag(None, "default: on where the GPU has it natively", GENERATE | MACHINE | TRACE)
    fp16: bool | None = flag(None, "half precision with loss scaling, for older GPUs", GENERATE | MACHINE | TRACE)
    torch_compile: bool = flag(False, "train with each block compiled, once for all lengths", TRACE)
    share_prefixes: bool | None = flag(None, "compute rows' common beginnings once (default: where that is exact)")
    coalesce_grad_reduction: bool | None = flag(
        None, "ZeRO-2, ZeRO-3: exchange gradients once a step (default: where the plan has room)"
    )
    use_liger_kernel: bool = flag(False, "GPUs: train with Liger's norm, rotary and MLP kernels")
    ddp_backend: Literal["nccl", "gloo"] | None = flag(
        None, "gloo lets ranks share a GPU, for tests", GENERATE | MACHINE
    )
    memory_limit: str | None = flag(None, "treat each device as one of this size, such as 8GB", GENERATE)
    nvme_path: str | None = flag(None, "zero3-nvme: a folder on a fast disk (default: the output folder)")
    ddp_timeout: int = flag(1800, "seconds that the ranks wait for one that hangs", GENERATE | MACHINE, at_least=1)
    local_rank: int = flag(-1, "passed by the deepspeed launcher", GENERATE | MACHINE)


@dataclass(frozen=True)
class TrainingSettings:
    """The steps, and where their results go."""

    output_dir: str | None = flag(None, "default: a new folder under runs/", FULL_RUN)
    replace_run: bool = flag(False, "move an earlier run in --output_dir aside, instead of stopping", FULL_RUN)
    do_train: bool | None = flag(None, "default: when there are training rows", FULL_RUN | PER_CALL)
    global_batch_size: int | None = flag(
        None, "rows per step (default: batch x accumulation x replicas)", CHECKED, at_least=1
    )
    per_device_train_batch_size: int = flag(
        8, "if given, a micro-batch holds this many times the longest row's tokens", at_least=1
    )
    micro_batch_tokens: int | None = flag(
        None, "the most tokens in a micro-batch; a longer row runs alone (default: fitted to memory)", at_least=1
    )
    auto_find_batch_size: bool | None = flag(
        None, "go on in less memory after running out (default: if neither strategy nor micro-batch is given)"
    )
    gradient_accumulation_steps: int = flag(1, "a factor of the default global batch", PER_CALL, at_least=1)
    packing: bool = flag(False, "as in TRL, batch sizes count sequences of --max_length tokens, and not rows", PER_CALL)
    optim: str = flag("adamw_torch_fused", "as in transformers", FIXED)
    label_smoothing_factor: float = flag(
        0.0, "in training only; for dpo and simpo, the share of wrong pairs", CHECKED | TRACE, at_least=0, below=1
    )
    router_aux_loss_coef: float | None = flag(
        None, "weight of the experts' balancing loss (default: 0, or what the config turns on)", CHECKED, at_least=0
    )
    loraplus_lr_ratio: float | None = flag(None, "LoRA+: the learning rate of B over that of A", CHECKED, at_least=0)
    seed: int = flag(
        42, "seeds new weights, dropout and the order of rows", GENERATE | CHECKED, at_least=0, below=2**31
    )
    data_seed: int | None = flag(None, "seeds the order of rows alone", at_least=0)
    train_sampling_strategy: Literal["random", "sequential"] = flag("random", "the order of rows", PER_CALL)
    dataloader_drop_last: bool = flag(False, "leave out an epoch's last, short step", CHECKED)
    logging_steps: float = flag(10, "log every N steps, or every fraction of the run", FULL_RUN, at_least=0)
    resume_from_checkpoint: str | None = flag(None, "a checkpoint folder, or 'latest'", FULL_RUN)
    allow_changes: bool = flag(
        False, "resume even with other data, global batch or hyperparameters", FULL_RUN, needs="resume_from_checkpoint"
    )
    push_to_hub: bool = flag(False, "upload the finished model with its card", FULL_RUN | PER_CALL)
    hub_model_id: str | None = flag(None, "default: the output folder's name", FULL_RUN | PER_CALL, needs="push_to_hub")
    hub_private_repo: bool | None = flag(None, "false makes a new repository public", FULL_RUN, needs="push_to_hub")
    hub_revision: str | None = flag(None, "the branch to upload to", FULL_RUN, needs="push_to_hub")


@dataclass(frozen=True)
class EvaluationSettings:
    """Evaluation, predictions and samples."""

    do_eval: bool | None = flag(None, "default: when there are validation rows", FULL_RUN | PER_CALL)
    do_predict: bool = flag(False, "write predictions.jsonl for the test rows", FULL_RUN | PER_CALL)
    per_device_eval_batch_size: int = flag(8, "as for training; rows per batch in generation", at_least=1)
    predict_with_generate: bool | None = flag(None, "score generated text (default: on for seq2seq)")
    prediction_loss_only: bool = flag(False, "the same as --predict_with_generate false")
    generation_max_length: int | None = flag(None, "new tokens (default: 256, or the longest answer's)", at_least=1)
    generation_num_beams: int | None = flag(None, "default: the model's generation config", at_least=1)
    generation_config: str | None = flag(None, "a generation config's file, folder or hub name", GENERATE)
    early_stopping_patience: int | None = flag(
        None, "stop after N evaluations without improvement, and keep the best model", FULL_RUN, at_least=1
    )
    early_stopping_threshold: float = flag(
        0.0, "an improvement must be larger than this", FULL_RUN, at_least=0, needs="early_stopping_patience"
    )
    sample_prompt: str | None = flag(None, "show the answer to this before and after training", FULL_RUN | PER_CALL)
    sample_every: int | None = flag(None, "and every N steps (default prompt: the first row's)", FULL_RUN, at_least=1)


# A dataclass takes its last base's fields first, so this lists the groups from the end of --help to its start.
@dataclass(frozen=True)
class AllGroups(
    EvaluationSettings,
    TrainingSettings,
    DeviceSettings,
    GrpoSettings,
    PreferenceSettings,
    LabelSettings,
    ImageSettings,
    DataSettings,
    ModelSettings,
):
    """The flags of every group."""
