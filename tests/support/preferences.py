"""Preference losses and distillation in plain PyTorch, a sequence at a time. It uses nothing from the toolkit."""

import random

import numpy as np
import torch
from torch.nn.functional import kl_div, logsigmoid

from tests.support import tiny

BETA = 0.5


def pairs(count=23):
    """Very uneven pairs. Some have a prompt in common, and some answers begin alike or continue each other."""
    generator = random.Random(count)

    def tokens(*lengths):
        return [generator.randrange(3, tiny.VOCABULARY) for _ in range(generator.choice(lengths))]

    system, rows = tokens(12), []
    for number in range(count):
        prompt, start = system * (number % 3 == 0) + tokens(1, 2, 9, 25), tokens(0, 0, 4)
        chosen, rejected = start + tokens(1, 3, 9, 22), start + tokens(1, 2, 17)
        rejected = chosen + tokens(3) if number == 5 else rejected
        rows.append({"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected})
    return rows


def judged(count=23):
    return [
        {"prompt_ids": row["prompt_ids"], "completion_ids": row["chosen_ids"], "label": number % 3 != 1}
        for number, row in enumerate(pairs(count))
    ]


def token_logs(model, prompt, answer):
    tokens = torch.tensor(prompt + answer)
    logs = model(tokens[None]).logits[0, :-1].log_softmax(dim=-1)
    return logs[range(len(logs)), tokens[1:]][len(prompt) - 1 :]


def log_ratio(model, start, prompt, answer):
    with torch.no_grad():
        before = token_logs(start, prompt, answer).double().sum()
    return token_logs(model, prompt, answer).double().sum() - before


def both(rows, function):
    """For the chosen and for the rejected answers, a value of each."""
    return [
        torch.stack([function(row["prompt_ids"], row[side]) for row in rows]) for side in ("chosen_ids", "rejected_ids")
    ]


def rewards(chosen, rejected):
    return {
        "rewards/chosen": chosen.mean().item(),
        "rewards/rejected": rejected.mean().item(),
        "rewards/margins": (chosen - rejected).mean().item(),
        "rewards/accuracies": (chosen > rejected).double().mean().item(),
    }


def dpo(model, start, rows, loss_type="sigmoid", sft_weight=0, label_smoothing_factor=0):
    chosen, rejected = both(rows, lambda *sequence: log_ratio(model, start, *sequence))
    lengths = both(rows, lambda _, answer: torch.tensor(len(answer)))
    margin, flips = BETA * (chosen - rejected), label_smoothing_factor
    losses = {
        "sigmoid": -logsigmoid(margin),
        "hinge": torch.relu(1 - margin),
        "ipo": (chosen / lengths[0] - rejected / lengths[1] - 1 / (2 * BETA)) ** 2,
        "robust": (-(1 - flips) * logsigmoid(margin) + flips * logsigmoid(-margin)) / (1 - 2 * flips),
        "apo_zero": 1 - torch.sigmoid(BETA * chosen) + torch.sigmoid(BETA * rejected),
        "apo_down": torch.sigmoid(BETA * chosen) + 1 - torch.sigmoid(margin),
    }[loss_type]
    supervised = (
        -torch.cat([token_logs(model, row["prompt_ids"], row["chosen_ids"]) for row in rows]).mean()
        if sft_weight
        else 0
    )
    return losses.mean() + sft_weight * supervised, rewards(BETA * chosen, BETA * rejected)


def simpo(model, start, rows, simpo_gamma=0.5):
    chosen, rejected = both(rows, lambda *sequence: BETA * token_logs(model, *sequence).mean())
    return -logsigmoid(chosen - rejected - simpo_gamma).mean(), rewards(chosen, rejected)


def orpo(model, start, rows):
    chosen, rejected = both(rows, lambda *sequence: token_logs(model, *sequence).mean())
    odds = [each.exp() / (1 - each.exp()) for each in (chosen, rejected)]
    whole = [row["prompt_ids"] + row["chosen_ids"] for row in rows]
    supervised = -torch.cat([token_logs(model, tokens[:1], tokens[1:]) for tokens in whole]).mean()
    return supervised - BETA * logsigmoid((odds[0] / odds[1]).log()).mean(), rewards(BETA * chosen, BETA * rejected)


def with_partners(rows, seed=42):
    """Each row with the answer of the next on a circle, which is drawn as docs/preferences.md says."""
    circle = np.random.RandomState([seed, 0, *b"mismatched"]).permutation(len(rows)).tolist()
    following = dict(zip(circle, circle[1:] + circle[:1], strict=True))
    return [row | {"other": rows[following[at]]["completion_ids"]} for at, row in enumerate(rows)]


def kto(model, start, rows, desirable_weight=1, undesirable_weight=1):
    with torch.no_grad():
        kl = torch.stack([log_ratio(model, start, row["prompt_ids"], row["other"]) for row in rows]).mean().clamp(min=0)
    ratios = torch.stack([log_ratio(model, start, row["prompt_ids"], row["completion_ids"]) for row in rows])
    is_good = torch.tensor([row["label"] for row in rows])
    good, bad = ratios[is_good], ratios[~is_good]
    total = desirable_weight * (1 - torch.sigmoid(BETA * (good - kl))).sum()
    total = total + undesirable_weight * (1 - torch.sigmoid(BETA * (kl - bad))).sum()
    metrics = {"kl": kl.item(), "rewards/accuracies": ((good > 0).sum() + (bad < 0).sum()).item() / len(rows)}
    metrics |= {
        f"rewards/{name}": BETA * each.mean().item()
        for name, each in (("chosen", good), ("rejected", bad))
        if len(each)
    }
    if len(good) and len(bad):
        metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
    return total / len(rows), metrics


def reward(model, start, rows, center_rewards_coefficient=0):
    chosen, rejected = both(rows, lambda prompt, answer: model(torch.tensor([prompt + answer])).logits[0, 0])
    margins = torch.tensor([row.get("margin", 0) for row in rows])
    losses = -logsigmoid(chosen - rejected - margins) + center_rewards_coefficient * (chosen + rejected) ** 2
    return losses.mean(), rewards(chosen, rejected)


def distillation(model, teacher, rows, beta=1, temperature=1):
    def logs(network):
        found = []
        for row in rows:
            logits = network(torch.tensor([row["input_ids"]])).logits[0, :-1, : tiny.VOCABULARY]
            found.append((logits / temperature).log_softmax(dim=-1)[torch.tensor(row["labels"][1:]) != -100])
        return torch.cat(found)

    def kl(first, second):
        return kl_div(second, first, log_target=True, reduction="batchmean")

    student, taught = logs(model), logs(teacher).detach()
    if beta in (0, 1):
        return (kl(student, taught) if beta else kl(taught, student)), {}
    mixture = ((1 - beta) * student.exp() + beta * taught.exp()).log()
    return beta * kl(taught, mixture) + (1 - beta) * kl(student, mixture), {}


LOSSES = {each.__name__: each for each in (dpo, simpo, orpo, kto, reward, distillation)}
