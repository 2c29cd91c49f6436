"""Each preference and distillation method as a run on a tiny model, with its check against plain PyTorch."""

import pytest
import torch
import transformers

from tests.support import preferences, reference, tiny
from tests.support.ranks import read_lines, write_lines

CLASSIFIER = transformers.AutoModelForSequenceClassification
# By name: the task, and its options.
METHODS = {
    "dpo": ("dpo", {}),
    "dpo-sft": ("dpo", {"sft_weight": 0.7}),
    **{kind: ("dpo", {"loss_type": kind}) for kind in ("hinge", "ipo", "apo_zero", "apo_down")},
    "robust": ("dpo", {"loss_type": "robust", "label_smoothing_factor": 0.2}),
    "simpo": ("simpo", {"simpo_gamma": 0.3}),
    "orpo": ("orpo", {}),
    "kto": ("kto", {"desirable_weight": 0.8, "undesirable_weight": 1.5}),
    "reward": ("reward", {"center_rewards_coefficient": 0.1}),
    "forward": ("distillation", {"beta": 0, "temperature": 2}),
    "reverse": ("distillation", {}),
    "mixed": ("distillation", {"beta": 0.3, "temperature": 0.7}),
}


class Case:
    """A method's flags on a tiny model, and the plain process to hold the run against."""

    # The weight of the routers' balancing loss in the plain process.
    balancing = 0

    def __init__(self, method, kind, job, model_folder, tmp_path, **changes):
        self.task, self.options = METHODS[method]
        self.values, self.rows = job(kind, **changes)
        self.folder = self.second = self.values["model_name_or_path"]
        self.values |= {"task": self.task, **self.options}
        if self.task == "distillation":
            self.rows = tiny.tree_rows()
            shape = {"num_hidden_layers": 3, "hidden_size": 48, "vocab_size": tiny.VOCABULARY + 5}
            self.second = model_folder("granite", **shape)
            self.values["teacher_model_name_or_path"] = self.second
        elif self.task == "reward":
            self.rows = [row | {"margin": at % 3 / 4} for at, row in enumerate(preferences.pairs())]
            torch.manual_seed(0)
            self.folder = self.values["model_name_or_path"] = tmp_path / "classifier"
            CLASSIFIER.from_pretrained(self.second, num_labels=1, pad_token_id=tiny.PAD).save_pretrained(self.folder)
        else:
            self.rows = preferences.judged() if self.task == "kto" else preferences.pairs()
            self.values["beta"] = preferences.BETA
        write_lines(self.values["train_file"], self.rows)

    def load(self, folder=None):
        return (CLASSIFIER.from_pretrained if self.task == "reward" else tiny.load)(folder or self.folder)

    def loss(self, model, rows, second=None):
        value, figures = preferences.LOSSES[self.task](model, second or tiny.load(self.second), rows, **self.options)
        if not self.balancing:
            return value, figures
        sides = [key for key in ("chosen_ids", "rejected_ids", "completion_ids") if key in rows[0]]
        balance = reference.balancing_of(model, [row["prompt_ids"] + row[side] for row in rows for side in sides])
        return value + self.balancing * balance, figures | {"aux_loss": balance.item()}

    def with_partners(self, rows):
        return preferences.with_partners(rows) if self.task == "kto" else rows

    def check(self, model=None, second=None, load=None, tolerance=reference.TOLERANCE):
        """Train `model`, and compare each step's figures and the final weights. Returns it."""
        model, second, metrics = model or self.load(), second or tiny.load(self.second), []
        names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]

        def loss(rows):
            value, figures = self.loss(model, rows, second)
            metrics.append(figures)
            return value

        def weights(network):
            return torch.cat([network.get_parameter(name).detach().flatten() for name in names])

        output, initial = self.values["output_dir"], weights(model)
        reference.assert_same_log(output, reference.train(model, self.with_partners(self.rows), loss=loss), tolerance)
        for line, expected in zip(
            read_lines(output / "metrics.jsonl"), metrics if tolerance < 0.01 else (), strict=False
        ):
            assert {name: line[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)
            assert {name for name in line if name.startswith("rewards/")} <= expected.keys()
        moved = reference.distance(initial, weights(model))
        assert moved > 10 * reference.TOLERANCE, "the comparison below would pass untrained"
        assert reference.distance(weights((load or self.load)(output)), weights(model)) < min(tolerance, moved / 3)
        return model
