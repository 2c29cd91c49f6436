"""Each GRPO loss as a run on a tiny model, with its check against plain PyTorch."""

import copy
import shutil
from itertools import groupby

import pytest
import torch
import transformers

from tests.support import grpo, reference, tiny
from tests.support.ranks import read_lines, write_lines

METHODS = {
    "dapo": {},
    "grpo": {"loss_type": "grpo", "beta": 0.3, "temperature": 0.7, "top_p": 0.9, "scale_rewards": "batch"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True},
    "iterated": {"num_iterations": 2, "beta": 0.1, "epsilon": 0.05, "epsilon_high": 0.1, "num_train_epochs": 1},
}
METHODS["gspo"] = METHODS["iterated"] | {"importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 0.02}


def sharded(tmp_path):
    """ZeRO-3 with no room for a whole model, so that each token gathers it."""
    zero = {"stage": 3, "stage3_max_live_parameters": 1000, "stage3_param_persistence_threshold": 0}
    return {"ranks": 2, "deepspeed": write_lines(tmp_path / "zero3.json", [{"zero_optimization": zero}])}


class Case:
    """A method's flags on a tiny model, and the plain process to hold the run against."""

    def __init__(self, method, kind, job, **changes):
        self.options = METHODS[method]
        self.values, _ = job(kind, **changes)
        self.output, stored = self.values["output_dir"], self.values["model_name_or_path"]
        self.folder = shutil.copytree(stored, self.output.with_name("model"))
        # Samples must not follow these.
        stray = {"do_sample": True, "top_k": 2, "repetition_penalty": 3.0}
        transformers.GenerationConfig(eos_token_id=grpo.ENDS, **stray).save_pretrained(self.folder)
        write_lines(self.values["train_file"], grpo.prompts())
        self.values |= {
            "model_name_or_path": self.folder,
            "reward_funcs": [f"{grpo.FILE}:divisible", f"{grpo.FILE}:brief"],
            "reward_weights": [1, 0.5],
            "num_generations": grpo.GROUP,
            "max_completion_length": grpo.LENGTH,
            "per_device_train_batch_size": 2,
            "per_device_eval_batch_size": 4,
            **self.options,
        }

    def lines(self, output=None):
        return read_lines((output or self.output) / "completions.jsonl")

    def check(self, model=None, load=tiny.load, tolerance=reference.TOLERANCE, peer=None):
        """Train `model` on the logged completions, and compare each step's figures and the final weights."""
        model, metrics, kept = model or tiny.load(self.folder), [], []
        start, names = copy.deepcopy(model), [name for name, each in model.named_parameters() if each.requires_grad]
        rollouts = [list(lines) for _, lines in groupby(self.lines(), lambda line: line["step"])]
        steps = [(lines, at) for lines in rollouts for at in range(self.options.get("num_iterations", 1))]

        def loss(_rows):
            lines, iteration = steps[len(metrics)]
            value, figures, logs = grpo.loss(model, start, lines, kept[-1] if iteration else None, **self.options)
            if weight := self.values.get("router_aux_loss_coef"):
                balance = reference.balancing_of(model, [grpo.sampled_row(line)["input_ids"] for line in lines])
                value, figures = value + weight * balance, figures | {"aux_loss": balance.item()}
            kept.append(kept[-1] if iteration else logs)
            metrics.append(figures)
            return peer(model, lines, iteration) if peer else value

        def weights(network):
            return torch.cat([network.get_parameter(name).detach().flatten() for name in names])

        log = reference.train(model, grpo.prompts(), loss=loss, must_clip=False)
        for line, expected, figures in zip(read_lines(self.output / "metrics.jsonl"), log, metrics, strict=True):
            # Advantages add up to zero, and so may the loss.
            assert {name: line[name] for name in expected} == pytest.approx(
                expected, rel=tolerance, abs=tolerance / 100
            )
            if tolerance <= reference.TOLERANCE:
                assert {name: line[name] for name in figures} == pytest.approx(figures, rel=1e-3, abs=1e-6)
        moved = reference.distance(weights(start), weights(model))
        assert moved > 10 * reference.TOLERANCE, "the comparison below would pass untrained"
        assert reference.distance(weights(load(self.output)), weights(model)) < min(tolerance, moved / 3)
        return metrics
