"""Training a workload with this toolkit, the Trainer or TRL, as it runs on each rank."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import datasets
import peft
import torch
import transformers
from peers.arms import Arm, peer_recipe, toolkit_flags
from peers.epochs import Epochs
from peers.varlen import attention_for_packs
from peers.workloads import MAX_LENGTH, SIDES, Row, Workload

from ds_toolkit.bench.trial import trainer_for
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.distributed import launch
from ds_toolkit.distributed.world import World
from ds_toolkit.ops.liger import require_liger
from ds_toolkit.planner.forecast import Forecast
from ds_toolkit.planner.tune import checkpointing_flags
from ds_toolkit.train.trainer import StepTrainer

Timer = Callable[[World], Epochs]


def measure(name: str, workload: Workload, rows: list[Row], counts_tensors: bool = True) -> dict[str, Any]:
    arm = Arm.named(name)
    train = _toolkit if arm.tool == "toolkit" else _peer
    epochs, figures = train(
        name, workload, rows, partial(Epochs, arm=arm, workload=workload, counts_tensors=counts_tensors)
    )
    return figures | epochs.figures(workload.tokens(rows))


@contextmanager
def planned_trainer(name: str, flags: dict[str, Any]) -> Iterator[tuple[StepTrainer, dict[str, Any]]]:
    """Yield the toolkit's trainer, and the planner's choices. As in `train`, it chooses what the arm leaves open."""
    plan: dict[str, Any] = {}

    def note(forecast: Forecast) -> None:
        chosen = forecast.candidate
        plan.update(checkpointing_flags(chosen.settings), micro_batch_tokens=chosen.token_budget)
        plan.update(coalesces=bool(chosen.settings.coalesce_grad_reduction), needed_bytes=chosen.needed_bytes)

    with trainer_for(flags, on_forecast=None if Arm.named(name).micro_batch else note) as trainer:
        yield trainer, plan


def _toolkit(name: str, workload: Workload, rows: list[Row], timer: Timer) -> tuple[Epochs, dict[str, Any]]:
    with planned_trainer(name, toolkit_flags(name, workload, rows)) as (trainer, plan):
        job = trainer.job
        epochs = timer(job.world)
        trainer.rank_model.job = replace(job, task=replace(job.task, collator=epochs.shortening(job.task.collator)))
        trainer.add_callback(epochs)
        trainer.train()
        epochs.reference_seconds = max(trainer.job.world.gather(trainer.reference.seconds))
        facts = {"fast_paths": trainer.rank_model.fast_paths(), "graphs_compiled": trainer.meter.graphs_compiled}
        return epochs, facts | {"plan": plan}


def _batching(arm: Arm, workload: Workload, rows: list[Row], ranks: int) -> dict[str, int]:
    """Packs are not rows, so a step gets as many as hold its rows' tokens, in even micro-batches."""
    if "pack" not in arm.options:
        return {"gradient_accumulation_steps": workload.global_batch // arm.micro_batch // ranks}
    packs = workload.tokens(rows) / len(rows) * workload.global_batch / MAX_LENGTH / ranks
    count = math.ceil(packs / arm.micro_batch)
    return {"gradient_accumulation_steps": count, "per_device_train_batch_size": math.ceil(packs / count)}


def _peer(name: str, workload: Workload, rows: list[Row], timer: Timer) -> tuple[Epochs, dict[str, Any]]:
    """The toolkit only forms the process group. Threads, cores and huge pages are the same for all."""
    arm = Arm.named(name)
    world = launch.join_world(Settings(), PRESETS[arm.strategy])
    recipe = peer_recipe(arm, workload, world) | _batching(arm, workload, rows, world.size)
    recipe |= {"train_sampling_strategy": arm.order}
    if "liger" in arm.options:
        require_liger(world.device)
    if "compile" in arm.options:
        # Block by block, as ours. A whole 8B model would compile for longer than its arm may take.
        os.environ["ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION"] = "true"
    epochs, flattens = timer(world), "flatten" in arm.options
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    if workload.has_pairs:
        trainer = _dpo_trainer(arm, workload, rows, recipe, tokenizer, epochs)
    elif arm.tool == "trl":
        import trl

        packing = {"packing": True, "max_length": MAX_LENGTH} if "pack" in arm.options else {"max_length": None}
        arguments = trl.SFTConfig(**recipe, **packing, padding_free=flattens)
        table = datasets.Dataset.from_list(rows)
        trainer = trl.SFTTrainer(peer_model(arm, workload), arguments, train_dataset=table, processing_class=tokenizer)
    else:
        arguments = transformers.TrainingArguments(**recipe)
        padding, flattening = transformers.DataCollatorForSeq2Seq(tokenizer), transformers.DataCollatorWithFlattening()
        trainer = transformers.Trainer(peer_model(arm, workload), arguments, flattening if flattens else padding, rows)
    if trainer.accelerator.num_processes != world.size:
        raise RuntimeError("accelerate does not count the ranks, and would train them apart.")
    if "compile" not in arm.options:
        _require_precision(trainer.model, workload)
    trainer.data_collator = epochs.shortening(trainer.data_collator)
    trainer.add_callback(epochs)
    trainer.train()
    return epochs, {}


def _require_precision(model: torch.nn.Module, workload: Workload) -> None:
    """Fail if the first product is in another type than the workload's, which would make the baseline unfair."""

    def check(_layer: Any, _inputs: Any, output: torch.Tensor) -> None:
        hook.remove()
        if output.dtype != (torch.bfloat16 if workload.is_bf16 else torch.float32):
            raise RuntimeError(f"The peer computes in {output.dtype}.")

    hook = next(each for each in model.modules() if isinstance(each, torch.nn.Linear)).register_forward_hook(check)


def _dpo_trainer(
    arm: Arm, workload: Workload, rows: list[Row], recipe: dict[str, Any], tokenizer: Any, epochs: Epochs
) -> Any:
    import trl

    class OnTokens(trl.DPOTrainer):
        def _prepare_dataset(self, table: Any, *_: Any) -> Any:
            return table

        def _precompute_ref_logps(self, table: Any, *arguments: Any) -> Any:
            started = time.perf_counter()
            scored = super()._precompute_ref_logps(table, *arguments)
            epochs.reference_seconds = max(epochs.world.gather(time.perf_counter() - started))
            return scored

    precomputes = "precompute" in arm.options
    arguments = trl.DPOConfig(
        **recipe, max_length=None, precompute_ref_log_probs=precomputes, remove_unused_columns=False
    )
    # For group_by_length. The reference is computed in the table's order, so sorting spares it padding too.
    lengths = [len(row["prompt_ids"]) + max(len(row[side]) for side in SIDES) for row in rows]
    table = datasets.Dataset.from_list(rows).add_column("length", lengths).sort("length")
    # TRL keeps the reference beside the table's file, where all ranks must find it.
    table.save_to_disk(folder := recipe["output_dir"])
    table = datasets.load_from_disk(epochs.world.gather(folder)[0])
    reference = None if precomputes else peer_model(arm, workload)
    return OnTokens(peer_model(arm, workload), reference, arguments, train_dataset=table, processing_class=tokenizer)


def _in_four_bits(dtype: torch.dtype) -> dict[str, Any]:
    """QLoRA's format, which is the toolkit's too."""
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": config, "device_map": {"": "cuda" if torch.cuda.is_available() else "cpu"}}


def peer_model(arm: Arm, workload: Workload) -> Any:
    """Call this after the arguments exist, so that ZeRO-3 shards the model as it loads.

    As in the toolkit, trained weights are fp32, unless DeepSpeed keeps fp32 masters of them.
    """
    needs_fp32 = not (workload.lora_rank or arm.strategy.startswith("zero"))
    kind = transformers.AutoModelForSeq2SeqLM if workload.is_seq2seq else transformers.AutoModelForCausalLM
    dtype = torch.bfloat16 if workload.is_bf16 and not needs_fp32 else torch.float32
    model = kind.from_pretrained(
        workload.model,
        dtype=dtype,
        attn_implementation=attention_for_packs() if "pack" in arm.options else None,
        # Hub kernels would need a network.
        use_kernels=False,
        **_in_four_bits(dtype) if workload.is_4bit else {},
    )
    if rank := workload.lora_rank:
        adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        return peft.get_peft_model(model, adapter)
    return model
