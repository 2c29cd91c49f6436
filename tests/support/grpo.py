"""Prompts and reward functions for GRPO, and its loss in plain PyTorch. It uses nothing from the toolkit."""

import random
import statistics

import torch

from tests.support import tiny

GROUP, LENGTH = 3, 9
FILE = __file__
# With so many end tokens, completions have very uneven lengths, and some are cut off.
ENDS = [tiny.END, *range(100, 140)]


def prompts(count=23, lengths=(1, 4, 30), prefix="Worked example. "):
    draw = random.Random(0)
    texts = [prefix * (at % 2) + "".join(draw.choices("abc ", k=draw.choice(lengths))) for at in range(count)]
    return [{"prompt": f"{text}:", "Divisor": 2 + at % 3} for at, text in enumerate(texts)]


def divisible(completion_ids, Divisor, **_):  # noqa: N803 (a column keeps its case)
    """Often the same for a whole group."""
    return [float(tokens[0] % each == 0) for tokens, each in zip(completion_ids, Divisor, strict=True)]


def brief(prompts, completions, Divisor, **_):  # noqa: N803 (a column keeps its case)
    return [-len(text) / 10 if each == 2 else None for text, each in zip(completions, Divisor, strict=True)]


def token_logs(model, prompt, completion, temperature):
    logits = model(input_ids=torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(dim=1)[range(len(completion)), completion]


def sampled_row(line):
    """The row of a line of completions.jsonl that has one turn."""
    prompt, completion = tiny.tokenizer()(line["prompt"])["input_ids"], line["completion_ids"]
    return {"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion}


def episode_logs(model, line, temperature):
    """The log-probabilities of a line's sampled tokens, each in the sequence that it was sampled in."""
    found = []
    for row in line.get("sequences") or [sampled_row(line)]:
        logs = token_logs(model, row["input_ids"][:1], row["input_ids"][1:], temperature)
        found.append(logs[torch.tensor(row["labels"][1:]) != -100])
    return torch.cat(found)


def advantages(groups, scale_rewards="group", **_):
    every = [each for group in groups for each in group]
    spreads = {"group": [*map(statistics.stdev, groups)], "batch": [statistics.stdev(every)] * len(groups)}
    scales = [each + 1e-4 for each in spreads[scale_rewards]] if scale_rewards in spreads else [1] * len(groups)
    return [
        (each - statistics.mean(group)) / scale for group, scale in zip(groups, scales, strict=True) for each in group
    ]


def loss(model, start, lines, old=None, **options):
    """The loss on one step's lines of completions.jsonl, its metrics, and the log-probabilities."""
    beta, temperature, low = options.get("beta", 0), options.get("temperature", 1), options.get("epsilon", 0.2)
    rewards = [line["reward"] for line in lines]
    gains = advantages([rewards[at : at + GROUP] for at in range(0, len(lines), GROUP)], **options)
    assert [round(line["advantage"], 6) for line in lines] == [round(each, 6) for each in gains]
    terms, divergences, clipped, logs = [], [], [], []
    for at, (line, gain) in enumerate(zip(lines, gains, strict=True)):
        logs.append(episode_logs(model, line, temperature))
        if options.get("mask_truncated_completions") and line["completion_ids"][-1] not in ENDS:
            continue
        log_ratio = logs[-1] - (old or logs)[at].detach()
        is_whole = options.get("importance_sampling_level") == "sequence"
        ratio = (log_ratio.mean().expand_as(log_ratio) if is_whole else log_ratio).exp()
        bounded = ratio.clamp(1 - low, 1 + options.get("epsilon_high", low))
        gap = episode_logs(start, line, temperature).detach() - logs[-1]
        divergences.append((gap.exp() - gap - 1) * log_ratio.exp())
        clipped.append(bounded * gain < ratio * gain)
        terms.append(beta * divergences[-1] - torch.minimum(ratio * gain, bounded * gain))
    value = {
        "dapo": lambda: torch.cat(terms).mean(),
        "grpo": lambda: sum(each.mean() for each in terms) / len(lines),
        "dr_grpo": lambda: torch.cat(terms).sum() / (len(lines) * LENGTH),
    }[options.get("loss_type", "dapo")]()
    metrics = {"reward": statistics.mean(rewards), "clip_ratio/region_mean": torch.cat(clipped).float().mean().item()}
    metrics["completions/mean_length"] = statistics.mean(map(len, logs))
    return (
        value,
        metrics | ({"kl": torch.cat(divergences).mean().item()} if beta else {}),
        [each.detach() for each in logs],
    )


def token_sum(completion_ids, **_):
    return [*map(sum, completion_ids)]
