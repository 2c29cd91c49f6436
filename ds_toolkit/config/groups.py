"""Declare the flags that are not specific to a task, as one dataclass for each section of --help.

A function that reads the flags of only one section can use that section's dataclass as its parameter's type.
Task-specific flags are declared in the task's own file.
"""

from dataclasses import dataclass, field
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
Document = Literal["file", "paragraph", "line"]
# One or more paths. A single path stays a string.
Names = list[str] | str | None


@dataclass(frozen=True)
class ModelSettings:
    """The flags that say which model to load, and which of its weights to train."""

    model_name_or_path: str | None = flag(None, "a hub name, model folder or LoRA adapter folder", GENERATE | PATH)
    config_name: str | None = flag(None, "build a model with random weights from this config, and load none", PATH)
    tokenizer_name: str | None = flag(None, "a hub name or folder (default: the model's tokenizer)", GENERATE | PATH)
    trust_remote_code: bool = flag(False, "allow running the Python code that comes with the model", GENERATE)
    attn_implementation: str | None = flag(None, "sdpa, eager, flash_attention_2, ...", GENERATE | TRACE)
    add_tokens: list[str] | None = flag(None, "tokens to add to the vocabulary", FIXED | TRACE)
    freeze_embeddings: bool = flag(False, "do not train the token and position embeddings", FIXED | TRACE)
    disable_dropout: bool = flag(False, "set every dropout rate in the model's config to zero", CHECKED)
    load_in_4bit: bool | None = flag(
        None, "QLoRA: quantise the frozen base model to NF4 (default: on for an adapter trained so)", GENERATE | FIXED
    )
    use_peft: bool | None = flag(None, "train a LoRA adapter with TRL's defaults: rank 16, alpha 32, dropout 0.05")
    lora_rank: int = flag(0, "train a LoRA adapter of this rank instead of the whole model", FIXED | TRACE, at_least=0)
    lora_alpha: float | None = flag(None, "LoRA's scaling factor alpha (default: twice the rank)", FIXED, at_least=0)
    lora_dropout: float = flag(0.0, "the dropout rate on the adapter's input", CHECKED | TRACE, at_least=0, below=1)
    lora_target_modules: list[str] | None = flag(
        None, "the layers that get LoRA (default: all-linear, every linear layer except the head)", FIXED | TRACE
    )
    lora_target_parameters: list[str] | None = flag(
        None, "put LoRA on experts' weights that are stored as one tensor, such as experts.down_proj", FIXED | TRACE
    )
    lora_modules_to_save: list[str] | None = flag(
        None, "layers to train in full together with the adapter, such as lm_head", FIXED | TRACE
    )
    use_dora: bool = flag(False, "DoRA: also learn the magnitude of each output feature", FIXED | TRACE)
    use_rslora: bool = flag(False, "scale the adapter by alpha / sqrt(rank) instead of alpha / rank", FIXED)


@dataclass(frozen=True)
class DataSettings:
    """The flags that name the data, and say how its rows are read and tokenised."""

    task: str | None = flag(None, "a task's name or .py file (default: inferred from the model and columns)", CHECKED)
    train_file: Names = flag(
        None, "training rows: files, folders or glob patterns of JSON, CSV, Parquet, text, ...", PER_CALL | PATH
    )
    streaming: bool = flag(
        False,
        "read and tokenise --train_file while training, for a large corpus; needs --max_steps",
        FULL_RUN | PER_CALL | CHECKED,
    )
    train_weights: list[float] | None = flag(None, "passes over each --train_file in an epoch (default: 1)", CHECKED)
    validation_file: Names = flag(
        None, "rows to evaluate on; several files are scored together, and each separately", FULL_RUN | PER_CALL
    )
    validation_split: float = flag(
        0.0, "hold out this fraction, or number, of the training rows for validation", FULL_RUN | CHECKED, at_least=0
    )
    test_file: str | None = flag(None, "rows for --do_predict", FULL_RUN | PER_CALL)
    data_dir: str | None = flag(None, "a folder whose data files are named train, val and test", PER_CALL | PATH)
    dataset_name: str | None = flag(
        None, "a dataset's hub name, or a folder that `datasets` saved, instead of files", PER_CALL | PATH
    )
    dataset_config_name: str | None = flag(None, "the configuration of --dataset_name", PER_CALL)
    dataset_train_split: str | None = flag(None, "the split to train on, such as train_sft or train[:20%]", PER_CALL)
    dataset_test_split: str | None = flag(None, "the split to evaluate on", PER_CALL | FULL_RUN)
    source_column: str | None = flag(None, "the input column (default: recognised by its name)", GENERATE)
    target_column: str | None = flag(None, "the answer or label column (default: recognised by its name)")
    dataset_text_field: str | None = flag(None, "train on the whole text of this column, with no prompt and answer")
    source_prefix: str = flag("", "text to put before every input, such as 'summarize: '", GENERATE | TOKENS | FORMAT)
    task_params: str | None = flag(None, "take --source_prefix from this entry of the model's task_specific_params")
    source_lang: str | None = flag(None, "translation: the source language's code", GENERATE | TOKENS | FORMAT)
    target_lang: str | None = flag(None, "translation: the target language's code", GENERATE | TOKENS | FORMAT)
    apply_chat_template: bool | None = flag(
        None,
        "format inputs and answers with the chat template (default: as the model was trained here, or else on if "
        "the tokenizer has a template)",
        GENERATE | TOKENS | FORMAT,
    )
    system_prompt: str | None = flag(
        None,
        "text or @file: the system message of rows that have none; implies --apply_chat_template",
        GENERATE | TOKENS | FORMAT,
    )
    chat_template: str | None = flag(
        None, "Jinja text, or a file of it, that replaces the tokenizer's chat template", GENERATE | PATH
    )
    chat_template_kwargs: dict[str, Any] | None = flag(
        None, """variables for the chat template, such as '{"enable_thinking": false}'""", GENERATE | TOKENS | FORMAT
    )
    template_date: str | None = flag(None, "the date that a chat template writes (default: today)", GENERATE | TOKENS)
    train_on_inputs: bool = flag(False, "compute the loss on the prompts as well as on the answers", TOKENS)
    assistant_only_loss: bool = flag(
        True, "in rows that are whole chats, compute the loss on the assistant's turns only", TOKENS
    )
    max_length: int | None = flag(
        None, "the most tokens in a row, or in a seq2seq input (default: the model's limit)", GENERATE, at_least=2
    )
    max_target_length: int | None = flag(None, "seq2seq: the most tokens in a target (default: all)", at_least=2)
    long_rows: Literal["cut", "split", "drop"] | None = flag(
        None,
        "what to do with a row that is too long (default: split plain documents, cut other rows at a given "
        "--max_length, and drop rows that exceed the model's limit)",
        TOKENS,
    )
    document_per: Document | None = flag(
        None, "the part of a text file that makes one row (default: a line of .txt, a whole .md file)", GENERATE
    )
    max_train_samples: int | None = flag(None, "use only N rows of each training source", at_least=1)
    max_eval_samples: int | None = flag(None, "use only N rows of each validation source", FULL_RUN, at_least=1)
    max_predict_samples: int | None = flag(None, "use only N test rows", FULL_RUN, at_least=1)
    sample_rows: Literal["first", "random"] = flag(
        "first", "whether the --max_..._samples flags take the first rows or a seeded random sample"
    )
    encoding: str | None = flag(None, "the text encoding of data files, such as cp1251 (default: detected)", GENERATE)
    quoting: bool | None = flag(None, "whether quotes enclose cells in CSV and TSV files (default: detected)", GENERATE)
    skip_bad_rows: bool = flag(False, "count and leave out rows that cannot be read, instead of stopping", GENERATE)
    preprocessing_num_workers: int | None = flag(None, "processes that tokenise (default: one per core)", at_least=1)
    dry_run: bool = flag(False, "show rows as the model will see them, and stop", FULL_RUN | PER_CALL)
    text_columns: list[str] | None = flag(None, "the columns that hold a row's texts (default: recognised by name)")


@dataclass(frozen=True)
class ImageSettings:
    """The flags for vision-language models: how images are read, and which vision layers are trained."""

    image_folder: str | None = flag(
        None, "the folder that image paths are relative to (default: the data file's folder)", GENERATE | PATH
    )
    max_pixels: int | None = flag(
        None, "shrink larger images to this many pixels", GENERATE | TOKENS | FORMAT | CHECKED, at_least=1
    )
    processor_kwargs: dict[str, Any] | None = flag(
        None,
        """options for the model's processor, such as '{"do_image_splitting": false}'""",
        GENERATE | TOKENS | CHECKED | TRACE,
    )
    freeze_vision_tower: bool | None = flag(
        None, "do not train the image encoder (default: on in a run with images)", FIXED | TRACE
    )
    freeze_projector: bool | None = flag(
        None,
        "do not train the layers between image encoder and language model (default: on in a LoRA run with images)",
        FIXED | TRACE,
    )


@dataclass(frozen=True)
class DeviceSettings:
    """The flags that choose the parallelism strategy, the devices and the precision."""

    strategy: str | None = flag(None, f"{', '.join(PRESETS)}, or auto (the default)", GENERATE)
    deepspeed: str | None = flag(None, "a DeepSpeed JSON file, which also sets the strategy")
    devices: int | None = flag(
        None, "start this many ranks on this machine; not needed under a launcher", GENERATE | MACHINE, at_least=1
    )
    pipeline_stages: int | None = flag(None, "mp, pipeline: devices per replica (default: all)", GENERATE, at_least=1)
    tensor_parallel: int | None = flag(None, "tp: devices per replica (default: all)", at_least=1)
    device_map: str | None = flag(None, "mp, pipeline: each device's layers, as JSON or a JSON file", GENERATE)
    expert_parallel: int | None = flag(None, "divide a MoE model's experts among this many ranks", at_least=1)
    sequence_parallel: int | None = flag(None, "split each micro-batch's tokens over this many ranks", at_least=1)
    selective_checkpointing: bool | None = flag(
        None, "save memory: recompute all activations but the results of matrix products (default: on if needed)"
    )
    tiled_mlp: bool | None = flag(None, "save memory on long rows: run each MLP on one slice of the tokens at a time")
    activation_offloading: bool | None = flag(
        None, "save memory on long rows: checkpoint activations, and keep the blocks' inputs in CPU memory"
    )
    use_cpu: bool = flag(False, "run on the CPU even if there are GPUs", GENERATE | MACHINE)
    bf16: bool | None = flag(
        None, "compute in bfloat16 (default: on if the GPU supports it natively)", GENERATE | MACHINE | TRACE
    )
    fp16: bool | None = flag(None, "compute in float16 with loss scaling, for older GPUs", GENERATE | MACHINE | TRACE)
    torch_compile: bool = flag(
        False, "compile each block, once for all sequence lengths; if unset, a long run on GPUs may choose to", TRACE
    )
    share_prefixes: bool | None = flag(
        None, "compute a prefix that several rows share only once (default: on if the result stays the same)"
    )
    coalesce_grad_reduction: bool | None = flag(
        None, "ZeRO-2, ZeRO-3: reduce gradients once per step, not per micro-batch (default: on if memory allows)"
    )
    use_liger_kernel: bool = flag(False, "GPUs: train with Liger's norm, rotary and MLP kernels")
    ddp_backend: Literal["nccl", "gloo"] | None = flag(
        None, "the backend of torch.distributed; gloo lets ranks share a GPU, for tests", GENERATE | MACHINE
    )
    memory_limit: str | None = flag(None, "use at most this much memory on each device, such as 8GB", GENERATE)
    nvme_path: str | None = flag(None, "zero3-nvme: a folder on a fast disk (default: the output folder)")
    ddp_timeout: int = flag(1800, "seconds to wait for a rank that hangs", GENERATE | MACHINE, at_least=1)
    local_rank: int = flag(-1, "passed by the deepspeed launcher", GENERATE | MACHINE)


@dataclass(frozen=True)
class TrainingSettings:
    """The flags for batch sizes, the optimizer, seeds, resuming, and where a run's results are written."""

    output_dir: str | None = flag(
        None, "the folder or s3:// URL for the results (default: a new folder under runs/)", FULL_RUN
    )
    replace_run: bool = flag(False, "if --output_dir holds an earlier run, move it aside instead of stopping", FULL_RUN)
    do_train: bool | None = flag(None, "train (default: on if there are training rows)", FULL_RUN | PER_CALL)
    global_batch_size: int | None = flag(
        None, "rows per optimizer step (default: per-device batch x accumulation steps x replicas)", CHECKED, at_least=1
    )
    per_device_train_batch_size: int = flag(
        8, "if given, the token budget of a micro-batch is this number times the longest row's length", at_least=1
    )
    micro_batch_tokens: int | None = flag(
        None, "the most tokens in a micro-batch; a longer row runs alone (default: fitted to memory)", at_least=1
    )
    auto_find_batch_size: bool | None = flag(
        None,
        "after running out of memory, continue with settings that need less (default: on if you set neither the "
        "strategy nor the micro-batch size)",
    )
    gradient_accumulation_steps: int = flag(1, "multiplies the default --global_batch_size", PER_CALL, at_least=1)
    packing: bool = flag(False, "as in TRL: batch sizes count sequences of --max_length tokens, not rows", PER_CALL)
    optim: str = flag("adamw_torch_fused", "the optimizer, by its name in transformers", FIXED)
    label_smoothing_factor: float = flag(
        0.0,
        "label smoothing, in training only; for dpo and simpo, the fraction of pairs that are labelled wrongly",
        CHECKED | TRACE,
        at_least=0,
        below=1,
    )
    router_aux_loss_coef: float | None = flag(
        None,
        "the weight of a MoE model's load-balancing loss (default: 0, or the config's value if it enables that loss)",
        CHECKED,
        at_least=0,
    )
    loraplus_lr_ratio: float | None = flag(
        None, "LoRA+: the B matrices' learning rate divided by the A matrices'", CHECKED, at_least=0
    )
    seed: int = flag(
        42, "the seed for new weights, dropout and the order of rows", GENERATE | CHECKED, at_least=0, below=2**31
    )
    data_seed: int | None = flag(None, "a separate seed for the order of rows (default: --seed)", at_least=0)
    train_sampling_strategy: Literal["random", "sequential"] = flag("random", "the order of the rows", PER_CALL)
    dataloader_drop_last: bool = flag(False, "skip an epoch's last step if its batch is not full", CHECKED)
    logging_steps: float = flag(
        10, "log every N steps; a number below 1 is a fraction of the run", FULL_RUN, at_least=0
    )
    save_minutes: float | None = flag(
        None,
        "also save so often that a crash costs at most this many minutes; 0 turns that off (default: 30, if the run "
        "saves resumable checkpoints)",
        FULL_RUN,
        at_least=0,
    )
    resume_from_checkpoint: str | None = flag(None, "a checkpoint's folder or URL, or 'latest'", FULL_RUN)
    allow_changes: bool = flag(False, "resume even if the data, global batch or hyperparameters differ", FULL_RUN)
    push_to_hub: bool = flag(False, "upload the finished model and its model card", FULL_RUN | PER_CALL)
    hub_model_id: str | None = flag(
        None, "the repository to upload to (default: the output folder's name)", FULL_RUN | PER_CALL
    )
    hub_private_repo: bool | None = flag(None, "false makes a new repository public", FULL_RUN)
    hub_revision: str | None = flag(None, "the branch to upload to", FULL_RUN)


@dataclass(frozen=True)
class EvaluationSettings:
    """The flags for evaluation, test predictions, early stopping, and the example answers shown during training."""

    do_eval: bool | None = flag(None, "evaluate (default: on if there are validation rows)", FULL_RUN | PER_CALL)
    do_predict: bool = flag(False, "write predictions.jsonl for the test rows", FULL_RUN | PER_CALL)
    per_device_eval_batch_size: int = flag(
        8, "like --per_device_train_batch_size, for evaluation; in generation, the rows in a batch", at_least=1
    )
    predict_with_generate: bool | None = flag(None, "generate text and score it (default: on for seq2seq)")
    metrics: list[str] | None = flag(
        None, "more scores of generated answers: final_number, regex:PATTERN or FILE.py:FUNCTION", FULL_RUN | PER_CALL
    )
    prediction_loss_only: bool = flag(False, "the same as --predict_with_generate false")
    generation_max_length: int | None = flag(
        None, "the most tokens to generate (default: 256, or the length of the longest answer)", at_least=1
    )
    generation_num_beams: int | None = flag(
        None, "the beams of beam search (default: as in the model's generation config)", at_least=1
    )
    generation_config: str | None = flag(None, "a generation config's file, folder or hub name", GENERATE)
    early_stopping_patience: int | None = flag(
        None, "stop after N evaluations without improvement, and keep the best model", FULL_RUN, at_least=1
    )
    early_stopping_threshold: float = flag(
        0.0, "for early stopping, an improvement counts only if it is larger than this", FULL_RUN, at_least=0
    )
    sample_prompt: str | None = flag(
        None, "show the model's answer to this prompt before and after training", FULL_RUN | PER_CALL
    )
    sample_every: int | None = flag(
        None, "show the answer to --sample_prompt, or to the first row's prompt, every N steps", FULL_RUN, at_least=1
    )


# A dataclass takes its last base's fields first, so the groups are listed here in the reverse of their order in --help.
@dataclass(frozen=True)
class AllGroups(EvaluationSettings, TrainingSettings, DeviceSettings, ImageSettings, DataSettings, ModelSettings):
    """One dataclass with the values of all flags of a run. Its subclass `Settings` validates the values."""

    # The values of the task-specific flags that are set. A task reads them with `TaskFlags.of`.
    task_values: dict[str, Any] = field(default_factory=dict)
    # The values of the flags in `trainer_flags.FORWARDED` that are set.
    forwarded: dict[str, Any] = field(default_factory=dict)
    # The names of the flags that the user set. A DeepSpeed file or a checkpoint may override only the other flags.
    given: frozenset[str] = frozenset()
    # For a resumed run: the commit at which the run first loaded each hub model, by the model's name.
    hub_commits: dict[str, str] = field(default_factory=dict)
