"""Tiny encoders, and texts for them."""

import random

import torch
import transformers
from tokenizers import processors

from tests.support import tiny

_BERT = {"vocab_size": tiny.VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_BERT |= {"intermediate_size": 48, "max_position_embeddings": 128, "initializer_range": 0.3, "pad_token_id": tiny.PAD}
_BERT |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
KINDS = {
    "bert": _BERT,
    "roberta": _BERT,
    "deberta-v2": _BERT | {"relative_attention": True, "pooler_hidden_size": 32, "pos_att_type": ["p2c", "c2p"]},
}


def save(folder, kind="bert", **changes):
    """As encoders are published: with the head of their pre-training, and without a pooler."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **KINDS[kind] | changes)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    tokenizer = tiny.tokenizer()
    marks = [("<s>", tiny.START), ("</s>", tiny.END)]
    template = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B:1 </s>:1", marks)
    tokenizer.backend_tokenizer.post_processor, tokenizer.pad_token = template, "<pad>"
    names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names
    tokenizer.save_pretrained(folder)


def in_batch_loss(embed, rows, scale=20):
    """A step's mean loss, a text at a time. `embed` takes one text. It uses nothing from the toolkit."""

    def listed(cell):
        return cell if isinstance(cell, list) else [cell]

    parts = [
        (query, listed(good), [text for cell in bad for text in listed(cell)])
        for query, good, *bad in map(dict.values, rows)
    ]
    candidates = [text for _, good, bad in parts for text in good + bad]
    vectors = {text: embed(text) for text in dict.fromkeys([*candidates, *(query for query, _, _ in parts)])}
    total = 0
    for query, good, _ in parts:
        matches = [query] + [text for other, answers, _ in parts if other == query for text in answers]
        negatives = [text for text in candidates if text not in matches]
        for answer in good:
            cosines = [torch.cosine_similarity(vectors[query], vectors[text], dim=0) for text in (answer, *negatives)]
            total = total - (scale * torch.stack(cosines)).log_softmax(0)[0] / len(good)
    return total / len(rows)


def listed_rows():
    """23 rows in FlagEmbedding's layout. They share questions and answers, and some negatives copy a positive."""
    generator = random.Random(1)
    texts = [row["text"] + str(at) for at, row in enumerate(text_rows("text", count=30))]
    rows = [
        {
            "query": generator.choice(texts[:9]),
            "pos": generator.sample(texts[7:], generator.choice((1, 1, 2, 3))),
            "neg": generator.sample(texts[7:], generator.choice((0, 1, 2, 5))),
        }
        for _ in range(23)
    ]
    rows[0]["neg"].append(rows[0]["pos"][0])
    # The last step is this row alone.
    rows[-1]["neg"] = [text + "!" for text in texts[:4]]
    return rows


def text_rows(*columns, count=23, **targets):
    """Texts of very uneven lengths under these names, and each target's values in turn."""
    generator = random.Random(count)

    def text():
        return "".join(generator.choices("abcdefgh", k=generator.choice((1, 2, 5, 11, 37))))

    return [
        {name: text() for name in columns} | {name: values[at % len(values)] for name, values in targets.items()}
        for at in range(count)
    ]
