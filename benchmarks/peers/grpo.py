"""One step of GRPO, as it runs on each rank. Two steps on short prompts and completions warm up.

A further step on the same prompts may measure the peak of tensors. All its completions have the greatest length.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import datasets
import torch
import transformers
from peers import operators
from peers.arms import Arm, peer_recipe, toolkit_flags
from peers.tensor_peak import TensorPeak
from peers.training import peer_model, planned_trainer
from peers.workloads import Row, Workload

from ds_toolkit.config.parsing import NamedFunction
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.distributed import launch
from ds_toolkit.distributed.world import World
from ds_toolkit.rl.built_in_rewards import last_number
from ds_toolkit.train.step.meter import WARM_UP_STEPS
from ds_toolkit.utils import hardware

GENERATIONS, COMPLETION_LENGTH, _WARM_UP_LENGTH = 8, 128, 4
_SAMPLING = {"num_generations": GENERATIONS, "max_completion_length": COMPLETION_LENGTH, "max_steps": WARM_UP_STEPS + 2}


class TimedStep(transformers.TrainerCallback):
    """Times the step after the warm-up, and counts its completions' tokens as their reward function."""

    def __init__(self, world: World, arm: Arm, set_length: Callable[[int], None], counts_tensors: bool) -> None:
        self.world, self.set_length = world, set_length
        self.tokens = self.timed_tokens = self.peak_bytes = 0
        self.started = self.seconds = 0.0
        self.profiler = torch.profiler.profile() if "profile" in arm.options else None
        self.tensors = TensorPeak(world.device) if counts_tensors else None
        if self.tensors:
            self.tensors.watch_set_up()

    def _now(self) -> float:
        hardware.synchronise([self.world.device])
        self.world.barrier()
        return time.perf_counter()

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self.set_length(_WARM_UP_LENGTH if state.global_step < WARM_UP_STEPS else COMPLETION_LENGTH)
        if state.global_step > WARM_UP_STEPS:
            self.tensors.start()
        elif state.global_step == WARM_UP_STEPS:
            if self.tensors:
                self.tensors.pause()
            if self.profiler:
                self.profiler.start()
        self.tokens, self.started = 0, self._now()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step <= WARM_UP_STEPS:
            return
        is_timed = state.global_step == WARM_UP_STEPS + 1
        if is_timed:
            self.seconds, self.timed_tokens = self._now() - self.started, self.tokens
            self.peak_bytes = hardware.process_peak_bytes(self.world.device)
            if self.profiler:
                self.profiler.stop()
        if not (is_timed and self.tensors and self.tensors.needs_own_steps):
            control.should_training_stop = True
            if self.tensors:
                self.tensors.stop()

    def reward(
        self, completions: list[Any], completion_ids: list[list[int]], answer: list[str], **_: Any
    ) -> list[float]:
        """The right number, and a little for variety, so that every completion has an advantage and none is skipped."""
        self.tokens += sum(map(len, completion_ids))
        return [
            (last_number(turns[0]["content"]) == last_number(right)) + len(set(tokens)) / COMPLETION_LENGTH
            for turns, tokens, right in zip(completions, completion_ids, answer, strict=True)
        ]


def measure(name: str, workload: Workload, rows: list[Row], counts_tensors: bool) -> dict[str, Any]:
    arm, tokenizer = Arm.named(name), transformers.AutoTokenizer.from_pretrained(workload.model)
    warming = [row | {"prompt": row["prompt"][-1:]} for row in rows] * WARM_UP_STEPS
    steps = warming + 2 * rows
    if arm.tool == "toolkit":
        step, plan = _toolkit(name, workload, steps, counts_tensors)
    else:
        step, plan = _trl(arm, workload, steps, tokenizer, counts_tensors), {}
    prompts = sum(
        len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True).input_ids) for row in rows
    )
    sampled = sum(step.world.gather(step.timed_tokens))
    return {
        "tokens_per_second": (GENERATIONS * prompts + sampled) / step.seconds,
        "seconds": step.seconds,
        "prompt_tokens": prompts,
        "sampled_tokens": sampled,
        "peak_bytes": max(step.world.gather(step.peak_bytes)),
        "tensor_peak_bytes": step.tensors and max(step.world.gather(step.tensors.bytes)),
        "plan": plan,
        "shares": step.profiler and operators.shares(step.profiler, step.seconds),
    }


def _toolkit(name: str, workload: Workload, rows: list[Row], counts_tensors: bool) -> tuple[TimedStep, dict[str, Any]]:
    def reward(**arguments: Any) -> list[float]:
        return step.reward(**arguments)

    def set_length(count: int) -> None:
        job = trainer.job
        sampling = replace(job.task.sampling, completion_length=count)
        trainer.rank_model.job = replace(job, task=replace(job.task, sampling=sampling))

    flags = (
        toolkit_flags(name, workload, rows) | _SAMPLING | {"max_length": None, "train_sampling_strategy": "sequential"}
    )
    with planned_trainer(name, flags | {"reward_funcs": [NamedFunction.of(reward)]}) as (trainer, plan):
        step = TimedStep(trainer.job.world, Arm.named(name), set_length, counts_tensors)
        trainer.add_callback(step)
        trainer.train()
    return step, plan


def _trl(arm: Arm, workload: Workload, rows: list[Row], tokenizer: Any, counts_tensors: bool) -> TimedStep:
    import trl

    def set_length(count: int) -> None:
        trainer.generation_config.max_new_tokens = trainer.generation_kwargs["max_new_tokens"] = count

    world = launch.join_world(Settings(), PRESETS[arm.strategy])
    step = TimedStep(world, arm, set_length, counts_tensors)
    arguments = trl.GRPOConfig(
        **peer_recipe(arm, workload, world),
        **_SAMPLING,
        # TRL's batches count completions.
        gradient_accumulation_steps=workload.global_batch * GENERATIONS // arm.micro_batch // world.size,
        shuffle_dataset=False,
        use_transformers_continuous_batching="continuous" in arm.options,
        # CPU ranks share the host, of which each would take half.
        transformers_continuous_batching_config={"max_memory_percent": 0.15, "max_batch_tokens": 1024},
    )
    table = datasets.Dataset.from_list(rows)
    trainer = trl.GRPOTrainer(peer_model(arm, workload), step.reward, arguments, table, processing_class=tokenizer)
    trainer.add_callback(step)
    trainer.train()
    return step
