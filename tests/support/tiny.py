"""Tiny random models with dropout off, a byte-level tokenizer, and rows of very uneven lengths."""

import copy
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support import architectures

PAD, END, START = 0, 1, 2
VOCABULARY = 259
_IDS = {"vocab_size": VOCABULARY, "eos_token_id": END, "bos_token_id": START}
_DECODER = _IDS | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
    "pad_token_id": None,
}
_BART = _IDS | {
    "d_model": 32,
    "max_position_embeddings": 128,
    "dropout": 0.0,
    "pad_token_id": PAD,
    "decoder_start_token_id": END,
    "forced_eos_token_id": None,
    "init_std": 0.1,
    **{f"{stack}_layers": 2 for stack in ("encoder", "decoder")},
    **{f"{stack}_attention_heads": 4 for stack in ("encoder", "decoder")},
    **{f"{stack}_ffn_dim": 48 for stack in ("encoder", "decoder")},
}
CONFIGS = {
    "gpt2": _IDS
    | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128, "initializer_range": 0.1}
    | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    "llama": _DECODER,
    "t5": _IDS
    | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
    | {"decoder_start_token_id": PAD},
    "bart": _BART,
    "mbart": _BART,
    "pegasus": _BART,
    "marian": _BART | {"decoder_vocab_size": VOCABULARY},
    "blenderbot": _BART,
    "m2m_100": _BART | {"attention_dropout": 0.0, "encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0},
    "mistral": _DECODER | {"sliding_window": 8},
    "qwen2": _DECODER,
    "gemma2": _DECODER
    | {"head_dim": 8, "sliding_window": 8, "final_logit_softcapping": 1.5, "attn_logit_softcapping": 0.3}
    | {"query_pre_attn_scalar": 8},
    "cohere": _DECODER | {"logit_scale": 0.3},
    "granite": _DECODER | {"logits_scaling": 3.0},
    "phi": _DECODER,
    "mixtral": _DECODER | {"num_local_experts": 4},
    "lfm2": _DECODER | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "bloom": _IDS | {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.1},
}
_SMALL = _IDS | {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
# Architectures that only a few tests try.
MORE = {
    "qwen3": _DECODER | {"head_dim": 8},
    "opt": _SMALL | {"ffn_dim": 48, "word_embed_proj_dim": 16, "dropout": 0.0, "pad_token_id": PAD},
    "gpt_neox": _SMALL | {"intermediate_size": 48},
    "falcon": _SMALL,
    "mamba": _IDS | {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "doge": _DECODER,
    "inkling_text": _DECODER
    | {"head_dim": 8, "moe_intermediate_size": 16, "n_routed_experts": 4, "num_experts_per_tok": 2}
    | {"logits_mup_width_multiplier": 1.0},
    # Past place 32 of its input, it scales the queries of layers without positions.
    "llama4_text": _DECODER
    | {"head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 2, "no_rope_layers": [1, 0]}
    | {"floor_scale": 32, "attn_scale": 1.0},
    # Once a row has more than 24 tokens, its whole batch gets other frequencies.
    "phi3": _DECODER
    | {"original_max_position_embeddings": 24}
    | {"rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}},
    "umt5": CONFIGS["t5"],
    "xlm": {"vocab_size": VOCABULARY, "emb_dim": 32, "n_layers": 2, "n_heads": 4, "causal": True},
    "gemma3": {
        "text_config": _DECODER | {"head_dim": 8, "layer_types": ["full_attention"] * 2},
        "vision_config": {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
        | {"image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
    "gemma3n_text": _DECODER
    | {"head_dim": 8, "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8, "laurel_rank": 4}
    | {"num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 2, "activation_sparsity_pattern": [0.0] * 2},
}
KINDS = CONFIGS | MORE | architectures.KINDS


def tokenizer(appends_end=False):
    """It has no pad token, like GPT-2's."""
    tokens = ["<pad>", "</s>", "<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    if appends_end:
        backend.post_processor = processors.TemplateProcessing(
            "$A </s>", "$A </s> $B </s>", special_tokens=[("</s>", END)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", bos_token="<s>", extra_special_tokens=["<pad>"]
    )


# Its turns end with <pad>, which is not the tokenizer's end token.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}<pad>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def auto_class(config):
    if hasattr(config, "vision_config") and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def model(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(KINDS[kind]) | changes)
    torch.manual_seed(0)
    # Its causal class is the text side alone, and its checkpoints are of the whole.
    built = (transformers.AutoModelForImageTextToText if kind == "qwen3_5" else auto_class(config)).from_config(config)
    if hasattr(built, "final_logits_bias"):
        built.final_logits_bias.normal_()
    return built


def load(folder):
    """With plain transformers, and with every weight accounted for."""
    config = transformers.AutoConfig.from_pretrained(folder)
    loaded, report = auto_class(config).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return loaded


def token_rows(kind, count=23):
    generator = random.Random(count)

    def tokens(*lengths):
        return [generator.randrange(3, VOCABULARY) for _ in range(generator.choice(lengths))]

    rows = []
    for _ in range(count):
        source, target = tokens(1, 2, 5, 11, 37), [*tokens(0, 1, 3, 9, 22), END]
        if "decoder_start_token_id" in KINDS[kind]:
            rows.append({"input_ids": source, "labels": target})
        else:
            rows.append({"input_ids": source + target, "labels": [-100] * len(source) + target})
    return rows


def tree_rows():
    """23 rows, of which each step of 11 has nested prefixes, a repeated row, a row that continues another, and learnt
    tokens in what they share."""
    generator = random.Random(0)

    def tokens(count):
        return [generator.randrange(3, VOCABULARY) for _ in range(count)]

    def row(sequence, first_learnt):
        return {"input_ids": sequence, "labels": [-100] * first_learnt + sequence[first_learnt:]}

    rows = []
    for _ in range(3):
        system = tokens(12)
        short, long = system + tokens(3), system + tokens(14)
        answered = long + tokens(5)
        rows += [row(short + tokens(2), 15), row(answered, 26), row(tokens(9), 1), row(short + tokens(19), 4)]
        rows += [row(answered, 26), row(long + tokens(1), 1), row(answered + tokens(7), 29), row(system, 2)]
        rows += [row(system[:4] + tokens(30), 20), row(system + tokens(1), 12), row(answered, 9)]
    return rows[:23]
