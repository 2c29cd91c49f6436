"""One plain PyTorch process, a row at a time, on the model's own loss. It uses nothing from the toolkit."""

import re

import peft
import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.support import tiny
from tests.support.ranks import read_lines

TOLERANCE = 1e-4
# Clipping is active at every step. 23 rows make steps of 11, 11 and 1, the last of which leaves ranks idle.
RECIPE = {
    "global_batch_size": 11,
    "per_device_train_batch_size": 1,
    "num_train_epochs": 2,
    "learning_rate": 3e-3,
    "weight_decay": 0.1,
    "adam_beta2": 0.98,
    "warmup_steps": 1,
    "max_grad_norm": 0.02,
    "train_sampling_strategy": "sequential",
    "logging_steps": 1,
    "save_strategy": "no",
}


def row_loss(model, row, smoothing=0.0):
    """The row's summed loss, and its number of terms."""
    labels = torch.tensor([row["labels"]])
    output = model(input_ids=torch.tensor([row["input_ids"]]), labels=labels)
    shift = 0 if model.config.is_encoder_decoder else 1
    targets = labels[0, shift:]
    count = int((targets != -100).sum())
    if smoothing:
        return cross_entropy(output.logits[0, : len(targets)], targets, label_smoothing=smoothing) * count, count
    return output.loss * count, count


def mean_loss(model, rows, smoothing=0.0):
    sums, counts = zip(*(row_loss(model, row, smoothing) for row in rows), strict=True)
    return sum(sums) / sum(counts)


@torch.no_grad()
def token_accuracy(model, rows):
    hits = []
    for row in rows:
        logits = model(input_ids=torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]])).logits[0]
        targets = torch.tensor(row["labels"][0 if model.config.is_encoder_decoder else 1 :])
        hits += (logits[: len(targets)].argmax(dim=1) == targets)[targets != -100].tolist()
    return sum(hits) / len(hits)


def with_lora(model, rank):
    torch.manual_seed(42)
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))


def train(model, rows, smoothing=0.0, optimizer_class=None, loss=None):
    """Follows RECIPE, and returns a log like metrics.jsonl. `loss` is that of a step's rows, if they are not tokens."""
    size = RECIPE["global_batch_size"]
    steps = [rows[start : start + size] for start in range(0, len(rows), size)] * RECIPE["num_train_epochs"]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # As is usual, norms and biases do not decay; T5's table of position biases is one of them.
    exempt = {p for name, p in model.named_parameters() if re.search("bias|[Nn]orm|ln_", name)}
    groups = [
        {"params": [p for p in trained if p not in exempt], "weight_decay": RECIPE["weight_decay"]},
        {"params": [p for p in trained if p in exempt], "weight_decay": 0.0},
    ]
    optimizer = optimizer_class(groups) if optimizer_class else torch.optim.AdamW(groups, betas=(0.9, 0.98))
    model.train()
    log = []
    for index, step in enumerate(steps):
        rate = RECIPE["learning_rate"] * (0 if index == 0 else (len(steps) - index) / (len(steps) - 1))
        for group in optimizer.param_groups:
            group["lr"] = rate
        accuracy = {} if loss else {"mean_token_accuracy": token_accuracy(model, step)}
        mean = loss(step) if loss else mean_loss(model, step, smoothing)
        mean.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, RECIPE["max_grad_norm"])
        assert norm > RECIPE["max_grad_norm"]
        optimizer.step()
        optimizer.zero_grad()
        log.append({"loss": mean.item(), "grad_norm": norm.item(), "learning_rate": rate} | accuracy)
        if not loss:
            has_target = model.config.is_encoder_decoder
            log[-1]["tokens"] = sum(len(row["input_ids"]) + has_target * len(row["labels"]) for row in step)
    return log


def weights(model, only=""):
    return torch.cat([parameter.detach().flatten() for name, parameter in model.named_parameters() if only in name])


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def assert_same_log(output, expected, tolerance=TOLERANCE):
    logged = read_lines(output / "metrics.jsonl")
    assert [line["step"] for line in logged] == list(range(1, len(expected) + 1))
    for key in expected[0].keys() - {"mean_token_accuracy"}:
        assert [line[key] for line in logged] == pytest.approx([line[key] for line in expected], rel=tolerance), key
    # In half precision, another token may be the likeliest.
    if "mean_token_accuracy" in expected[0] and tolerance <= TOLERANCE:
        # Lines from a checkpoint of the first release have none.
        start = min(len(logged) - 1, sum("mean_token_accuracy" not in line for line in logged))
        found, wanted = ([line["mean_token_accuracy"] for line in log[start:]] for log in (logged, expected))
        assert found == pytest.approx(wanted)


def assert_same_training(output, folder, rows, lora_rank=0, model=None, tolerance=TOLERANCE, **options):
    """Loss, gradient norm, learning rate and tokens of each step, and the final weights (the adapter's, for LoRA)."""
    if model is None:
        model = with_lora(tiny.load(folder), lora_rank) if lora_rank else tiny.load(folder)
    only = "lora_" if lora_rank else ""
    initial = weights(model, only)
    assert_same_log(output, train(model, rows, **options), tolerance)

    saved = peft.PeftModel.from_pretrained(tiny.load(folder), output) if lora_rank else tiny.load(output)
    moved = distance(initial, weights(model, only))
    assert moved > 10 * TOLERANCE, "the comparison below would pass untrained"
    assert distance(weights(saved, only), weights(model, only)) < min(tolerance, moved / 3)
    return saved
