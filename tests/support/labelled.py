"""Rows for rerankers and token classifiers, and their losses in plain PyTorch, one sequence at a time."""

import random

import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from tests.support.encoders import text_rows

TAGS = ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]


def ranked_rows(count=23):
    draw, texts = random.Random(2), [row["text"] + str(at) for at, row in enumerate(text_rows("text", count=30))]
    return [
        {
            "query": draw.choice(texts),
            "pos": draw.sample(texts[:12], draw.choice((1, 1, 2))),
            "neg": draw.sample(texts[12:], draw.choice((1, 2, 4))),
        }
        for _ in range(count)
    ]


def pair_logits(model, tokenizer, query, texts):
    return torch.cat([model(**tokenizer(query, text, return_tensors="pt")).logits[0] for text in texts]).float()


def ranking_loss(model, tokenizer, rows, is_listwise=True):
    losses = []
    for row in rows:
        logits, count = pair_logits(model, tokenizer, row["query"], row["pos"] + row["neg"]), len(row["pos"])
        targets = (torch.arange(len(logits)) < count).float()
        binary = binary_cross_entropy_with_logits(logits, targets, reduction="none")
        losses.append(-logits.log_softmax(0)[:count].mean()[None] if is_listwise else binary)
    return torch.cat(losses).mean()


def tagged_rows(count=23, lengths=(1, 2, 5, 12)):
    draw, rows = random.Random(3), []
    for _ in range(count):
        words, tags = [], []
        for _ in range(draw.choice(lengths)):
            kind = draw.choice(("O", "LOC", "PER"))
            for prefix in "BI"[: draw.choice((1, 2))]:
                words.append("".join(draw.choices("abcdefgh", k=draw.choice((1, 2, 3)))))
                tags.append(kind if kind == "O" else f"{prefix}-{kind}")
        rows.append({"tokens": words, "ner_tags": tags})
    return rows


def character_labels(row):
    """The tiny tokenizer has a token for each character, and a space belongs to the word after it."""
    labels = []
    for word, tag in zip(row["tokens"], row["ner_tags"], strict=True):
        labels += [TAGS.index(tag)] + [TAGS.index(tag.replace("B-", "I-"))] * (len(word) - (not labels))
    return labels


def tagging_loss(model, tokenizer, rows):
    logits = []
    for row in rows:
        encoding = tokenizer(" ".join(row["tokens"]), return_special_tokens_mask=True, return_tensors="pt")
        logits.append(model(input_ids=encoding.input_ids).logits[encoding.special_tokens_mask == 0])
    return cross_entropy(
        torch.cat(logits).float(), torch.tensor([label for row in rows for label in character_labels(row)])
    )
