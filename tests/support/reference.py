"""One plain PyTorch process, a row at a time, on the model's own loss. It uses nothing from the toolkit."""

import re

import peft
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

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


def with_lora(model, rank, **options):
    torch.manual_seed(42)
    options = {"target_modules": "all-linear"} | options
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, **options))


def nf4(**options):
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True} | options
    return transformers.BitsAndBytesConfig(load_in_4bit=True, **options)


def in_4_bits(folder, loader=None, **options):
    """As transformers and bitsandbytes load it, with their own layers."""
    loader = loader or tiny.auto_class(transformers.AutoConfig.from_pretrained(folder))
    model = loader.from_pretrained(folder, dtype=torch.float32, device_map={"": "cpu"}, **options)
    for module in model.modules():
        # On some CPUs, evaluation would repack the weight for a kernel in bf16.
        module.support_avx512bf16_for_cpu = False
    return model


def rounded_to_4_bits(folder, loader=None):
    """A plain model with the values of that, and with its experts quantised in the same way."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = loader.from_pretrained(folder) if loader else tiny.load(folder)
    for name, stored in in_4_bits(folder, loader, quantization_config=nf4()).named_parameters():
        weight = model.get_parameter(name)
        # A classifier's head is trained, and so stays whole.
        if hasattr(stored, "quant_state") and not name.startswith(("classifier.", "score.", "classification_head.")):
            values = dequantize_4bit(stored.data, stored.quant_state)
            is_transposed = type(model.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D"
            weight.data = values.T.contiguous() if is_transposed else values
        elif "experts." in name and weight.dim() == 3:
            packed = quantize_4bit(weight.data.flatten(0, 1), compress_statistics=True, quant_type="nf4")
            weight.data = dequantize_4bit(*packed).view_as(weight)
    return model


def balanced_loss(model, coefficient):
    """The model's own loss on all of a step's rows as one padded batch, and the list of its balancing losses."""
    model.router_aux_loss_coef, balancing = coefficient, []

    def loss(rows):
        def padded(lists, filler):
            return pad_sequence([*map(torch.tensor, lists)], batch_first=True, padding_value=filler)

        tokens, labels = ([row[key] for row in rows] for key in ("input_ids", "labels"))
        mask = padded([[1] * len(each) for each in tokens], 0)
        output = model(padded(tokens, 0), mask, labels=padded(labels, -100), output_router_logits=True)
        balancing.append(output.aux_loss.item())
        return output.loss

    return loss, balancing


def balancing_of(model, sequences):
    """The model's own balancing loss on these lists of tokens, as one padded batch."""
    mask = pad_sequence([torch.ones(len(tokens), dtype=torch.long) for tokens in sequences], batch_first=True)
    return model(
        pad_sequence([*map(torch.tensor, sequences)], batch_first=True), mask, output_router_logits=True
    ).aux_loss


def train(model, rows, smoothing=0.0, optimizer_class=None, loss=None, ratio_of_b=1, must_clip=True):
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
    if ratio_of_b != 1:
        of_b = {p for name, p in model.named_parameters() if "lora_B" in name}
        groups.append(groups[0] | {"params": [p for p in groups[0]["params"] if p in of_b], "ratio": ratio_of_b})
        groups[0]["params"] = [p for p in groups[0]["params"] if p not in of_b]
    optimizer = optimizer_class(groups) if optimizer_class else torch.optim.AdamW(groups, betas=(0.9, 0.98))
    model.train()
    log = []
    for index, step in enumerate(steps):
        rate = RECIPE["learning_rate"] * (0 if index == 0 else (len(steps) - index) / (len(steps) - 1))
        for group in optimizer.param_groups:
            group["lr"] = rate * group.get("ratio", 1)
        accuracy = {} if loss else {"mean_token_accuracy": token_accuracy(model, step)}
        mean = loss(step) if loss else mean_loss(model, step, smoothing)
        mean.backward()
        for name, parameter in model.named_parameters():
            # An idle expert has a gradient of zeros if it is a slice of one tensor, and so it has as a module.
            if ".experts." in name and parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        norm = torch.nn.utils.clip_grad_norm_(trained, RECIPE["max_grad_norm"])
        # Clipping is at work in every step, unless a hinge loss has nothing left to learn.
        assert norm > RECIPE["max_grad_norm"] or mean == 0 or not must_clip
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


def assert_same_adapter(output, model, base, rows, tolerance=TOLERANCE, **options):
    """As `assert_same_training`, for all that this adapted model trains. The output must load onto `base`."""
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]

    def trained(adapted):
        return torch.cat([adapted.get_parameter(name).detach().flatten() for name in names])

    initial = trained(model)
    assert_same_log(output, train(model, rows, **options), tolerance)
    moved = distance(initial, trained(model))
    assert moved > 10 * TOLERANCE, "the comparison below would pass untrained"
    assert distance(trained(peft.PeftModel.from_pretrained(base, output)), trained(model)) < min(tolerance, moved / 3)


@torch.no_grad()
def assert_same_logits(found, expected, tolerance=TOLERANCE):
    tokens = torch.arange(3, 40)[None]
    assert distance(found.eval()(tokens).logits.float(), expected.eval()(tokens).logits) < tolerance
