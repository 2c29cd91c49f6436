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


def text_rows(*columns, count=23, **targets):
    """Texts of very uneven lengths under these names, and each target's values in turn."""
    generator = random.Random(count)

    def text():
        return "".join(generator.choices("abcdefgh", k=generator.choice((1, 2, 5, 11, 37))))

    return [
        {name: text() for name in columns} | {name: values[at % len(values)] for name, values in targets.items()}
        for at in range(count)
    ]
