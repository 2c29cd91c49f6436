"""A run that is started again and again on random layouts, and what must hold after each of its faults."""

import shutil
import sys
from collections import defaultdict
from functools import partial
from itertools import accumulate
from statistics import median

import pytest
import torch
from safetensors.torch import load_file

from tests.soak import faults
from tests.support import episodes, fault_injection, grpo, preferences, reference, tiny
from tests.support.ranks import read_json, read_lines, toolkit, write_lines

STEPS, EVERY, TOLERANCE = 12, 2, 1e-5
_SAMPLING = {"num_generations": grpo.GROUP, "max_completion_length": grpo.LENGTH, "beta": 0.1}
# Every second checkpoint lies between two steps on one rollout, and so stores its episodes.
_GSPO = {"importance_sampling_level": "sequence", "num_iterations": 4}
_SAMPLED = ("GRPO", "episodes", "on-policy")
WORKLOADS = {
    "supervised": (partial(tiny.token_rows, "llama"), {}),
    "LoRA": (partial(tiny.token_rows, "llama"), {"lora_rank": 4}),
    "DPO": (preferences.pairs, {"beta": preferences.BETA}),
    "GRPO": (grpo.prompts, {"reward_funcs": f"{grpo.FILE}:token_sum", **_SAMPLING}),
    "episodes": (partial(grpo.prompts, lengths=(1, 4, 9), prefix=""), _SAMPLING | episodes.WITH_ENVIRONMENT | _GSPO),
    "on-policy": (grpo.prompts, {"lmbda": 1, "max_completion_length": grpo.LENGTH}),
    "fp16": (partial(tiny.token_rows, "llama"), {"fp16": True}),
    "streamed": (partial(tiny.token_rows, "llama"), {"streaming": True}),
}
# Layouts round differently in fp16: the relative errors that this explains in the log and in the weights.
_FP16_TOLERANCES = 5e-2 / 8, 2 * torch.finfo(torch.float16).eps
_OWN_PHASES = {"reference": ("DPO",), "sampling": ("GRPO", "on-policy")}
_WHOLE_MODELS = [("single", 1), ("ddp", 2), ("ddp", 3), ("zero1", 2), ("zero2", 2), ("zero3", 2), ("zero3", 3)]
_WHOLE_MODELS += [("zero2-offload", 2), ("zero3-offload", 2)]
_OTHERS = [("mp", 2), ("pipeline", 2), ("tp", 2), ("zero3-nvme", 2)]
_STATUSES = {"kill": {-9, 1}, "SIGTERM": {0, 143, -15, 1}, "full disk": {0, 1, 2}, "out of memory": {0, 1}}
_STATUSES |= {"SIGHUP": {0, 129, -1, 1}, "broken pipe": {0, 141, 1}}
_STOPS = ("SIGTERM", "SIGHUP", "broken pipe")


def phases_of(workload):
    return [phase for phase in faults.PHASES if workload in _OWN_PHASES.get(phase, WORKLOADS)]


class Run:
    """`disk` is a small filesystem with the output folder and the cache, and `scratch` has all else."""

    def __init__(self, workload, scratch, disk, chance):
        self.workload, self.disk, self.chance = workload, disk, chance
        self.output, self.cache, self.notes = disk / "out", disk / "cache", scratch / "notes"
        self.whole, self.durations, self.distances = scratch / workload, defaultdict(list), []
        rows, options = WORKLOADS[workload]
        model = tiny.model("llama")
        if workload == "fp16":
            # Its gradients then overflow at the first loss scale, so there are repeats to remember.
            model.model.norm.weight.data *= 16
        model.save_pretrained(scratch / "model")
        tiny.tokenizer().save_pretrained(scratch / "model")
        if workload == "episodes":
            options = options | {"model_name_or_path": episodes.save(model, scratch / "calling")}
        elif workload == "on-policy":
            tiny.model("granite").save_pretrained(scratch / "teacher")
            options = options | {"teacher_model_name_or_path": scratch / "teacher"}
        elif workload == "streamed":
            parts = [write_lines(scratch / f"part-{number}.jsonl", rows(23)[number::6]) for number in range(6)]
            options = options | {"train_file": parts}
        self.flags = {
            "model_name_or_path": scratch / "model",
            "train_file": write_lines(scratch / "train.jsonl", rows(23)),
            "validation_file": write_lines(scratch / "validation.jsonl", rows(4)),
            "max_steps": STEPS,
            "global_batch_size": 5,
            "per_device_train_batch_size": 2,
            "logging_steps": 1,
            "learning_rate": 3e-4,
            "warmup_steps": 2,
            "weight_decay": 0.1,
            "auto_find_batch_size": True,
            "save_steps": EVERY,
            "save_total_limit": 1,
            "eval_strategy": "steps",
            "eval_steps": EVERY,
            "output_dir": self.output,
            "resume_from_checkpoint": "latest",
        } | options
        self._attempt(None, "single", 1).succeeded()
        shutil.move(self.output, self.whole)

    @property
    def saved_step(self):
        return max((int(path.name.partition("-")[2]) for path in self.output.glob("checkpoint-*")), default=0)

    def occurrences(self, phase):
        """How often the next start will pass through this phase, at least."""
        left = STEPS - self.saved_step
        counts = {"resuming": min(1, self.saved_step), "reference": min(1, left), "step": left, "sampling": left}
        return (counts | dict.fromkeys(("evaluation", "checkpoint"), left // EVERY)).get(phase, 1)

    def _layout(self):
        return self.chance.choice(_WHOLE_MODELS + _OTHERS * (self.workload not in _SAMPLED))

    def _attempt(self, fault, strategy, ranks):
        shutil.rmtree(self.notes, ignore_errors=True)
        self.notes.mkdir()
        (self.notes / "durations").touch()
        setups = partial(fault_injection.cache_in, self.cache), partial(faults.inject, fault, self.notes)
        # For the process that a lone one becomes, after running out of memory.
        cache = {"HF_DATASETS_CACHE": str(self.cache)}
        inject = partial(fault_injection.together, fault_injection.with_small_windows, *setups)
        result = toolkit(
            "train", strategy=strategy, ranks=ranks, environment=cache, inject=inject, draws=True, **self.flags
        )
        (self.disk / faults.FILLER).unlink(missing_ok=True)
        for phase, seconds in read_lines(self.notes / "durations"):
            self.durations[phase, strategy].append(seconds)
        return result

    def suffer(self, kind, phase):
        """Start the run with this fault, and check what that leaves."""
        (strategy, ranks), before = self._layout(), self.saved_step
        rank = 0 if phase == "report" or kind == "broken pipe" else self.chance.randrange(ranks)
        usual = median(self.durations[phase, strategy] or self.durations[phase, "single"] or [0.05])
        occurrence = self.chance.randint(1, min(3, self.occurrences(phase)))
        fault = faults.Fault(kind, phase, rank, occurrence, self.chance.uniform(0, usual), self.disk)
        if phase in ("tokenising", "checks", "reference"):
            shutil.rmtree(self.cache, ignore_errors=True)
        result = self._attempt(fault, strategy, ranks)
        shown = result.out + result.err
        story = f"{strategy} x{ranks}, rank {rank}: status {result.status}, checkpoint {before} to {self.saved_step}"
        problem = f"{fault}\n{story}\n{shown}"
        assert (self.notes / "struck").exists(), f"The fault did not strike: {problem}"
        assert result.status in _STATUSES[kind] and self.saved_step >= before, problem
        assert "Traceback" not in shown and "Passing over" not in shown, problem
        if result.status and kind in ("full disk", "out of memory"):
            remedy = "room" if kind == "full disk" else "memory"
            assert result.err.count("error: ") == 1 and remedy in result.err, problem
        if kind in _STOPS and phase in ("sampling", "step", "evaluation", "checkpoint"):
            assert self.saved_step == max(self._steps_logged(), default=0), f"A step was lost: {problem}"
        print(f"{self.workload}: {kind} in {phase}, {story}", file=sys.stderr, flush=True)
        if result.status == 0:
            self._check_result()

    def _steps_logged(self):
        path = self.output / "metrics.jsonl"
        return [line["step"] for line in read_lines(path)] if path.exists() else []

    def finish(self):
        result = self._attempt(None, *self._layout()).succeeded()
        assert "Passing over" not in result.out, result.out
        self._check_result()

    def _check_result(self):
        """Hold the finished run against the uninterrupted one, and make way for the next."""

        def both(read):
            return read(self.output), read(self.whole)

        def weights(folder):
            tensors = load_file(next(folder.glob("*.safetensors")))
            return torch.cat([tensors[name].flatten() for name in sorted(tensors)]).double()

        found, expected = both(lambda folder: read_lines(folder / "metrics.jsonl"))
        assert [line["step"] for line in found] == [line["step"] for line in expected]
        in_log, in_weights = reference.TOLERANCE, TOLERANCE
        if self.workload == "fp16":
            in_log, in_weights = _FP16_TOLERANCES
            # Each repeat halved the scale, and no restart forgot one or counted it twice.
            repeats = list(accumulate(line["repeats"] for line in found))
            assert [line["loss_scale"] for line in found] == [2.0 ** (16 - count) for count in repeats]
            assert read_json(self.output / "run.json")["loss_scale"]["repeats"] == repeats[-1] > 0
        for key in ("loss", "grad_norm", "eval_loss", "tokens"):
            values, wanted = ([line.get(key, 0) for line in log] for log in (found, expected))
            assert values == pytest.approx(wanted, rel=in_log, abs=reference.TOLERANCE / 100), key
        found, expected = both(lambda folder: [each["step"] for each in read_json(folder / "run.json")["evaluations"]])
        assert found == expected
        if self.workload in _SAMPLED:
            found, expected = both(lambda folder: (folder / "completions.jsonl").read_text().splitlines())
            assert found == expected, f"Completions differ: {sorted(line[:60] for line in {*found} ^ {*expected})}"
        found, expected = both(lambda folder: {path.name for path in folder.iterdir()})
        assert found == expected, f"Files left over or missing: {found ^ expected}"
        self.distances.append(reference.distance(*both(weights)))
        assert self.distances[-1] < in_weights
        shutil.rmtree(self.output)
