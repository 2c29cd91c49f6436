"""Anatomy, and the maps that are checked against it or chosen from it."""

import pytest
import transformers
from torch import nn

from ds_toolkit.config.defaults import choose_strategy
from ds_toolkit.config.parallelism import read_device_map
from ds_toolkit.config.settings import Settings
from ds_toolkit.errors import UserError
from ds_toolkit.models.inspect.anatomy import TypicalRow, trace_anatomy
from ds_toolkit.models.inspect.meta_model import meta_model, traceable_meta_model
from ds_toolkit.parallel.device_map import Footprint, automatic_placement, explicit_placement
from ds_toolkit.parallel.tensor import partition_config
from tests.support import tiny

GIB = 2**30


def outline(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **tiny.KINDS[kind] | changes)
    return traceable_meta_model(tiny.auto_class(config), config)


def anatomy(kind, shape=None, **changes):
    return trace_anatomy(outline(kind, **changes), shape or TypicalRow())


def depths(placement):
    return [len(span) for _, span in placement.runs()]


def test_an_encoder_decoder_of_unequal_depths():
    found = anatomy("t5", num_layers=3, num_decoder_layers=2)
    assert [(block.stack, block.index) for block in found.blocks] == [
        *(("encoder", index) for index in range(3)),
        *(("decoder", index) for index in range(2)),
    ]
    # Hidden states; then also the position bias; in the decoder also the encoder's output.
    assert [len(block.crossing) for block in found.blocks] == [1, 2, 2, 2, 3]
    assert found.blocks[2].surroundings == {"encoder.final_layer_norm", "decoder.embed_tokens"}
    assert found.parts["lm_head"] == {"lm_head.weight": "shared.weight"}
    assert found.totals(range(5)).elements == tiny.model("t5", num_layers=3, num_decoder_layers=2).num_parameters()


def test_flops_count_the_head_on_supervised_positions():
    first, last = anatomy("llama", TypicalRow(source=100, supervised=25)).blocks
    weights, attention = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48, 2 * 32 * 32
    assert first.flops == pytest.approx(2 * (weights + attention), rel=0.01)
    assert last.flops - first.flops == pytest.approx(2 * 32 * tiny.VOCABULARY / 4, rel=0.01)


def test_a_large_head_gets_fewer_blocks_beside_it():
    found = anatomy("llama", num_hidden_layers=12, vocab_size=1200)
    assert depths(automatic_placement(found, [GIB, GIB], Footprint(is_pipelined=True))) == [8, 4]


@pytest.mark.parametrize("is_pipelined", [False, True])
def test_a_small_card_beside_a_large_one(is_pipelined):
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "vocab_size": 32000}
    found = anatomy("llama", num_hidden_layers=22, **sizes)
    footprint = Footprint(is_pipelined=is_pipelined)
    placement = automatic_placement(found, [8 * GIB, 24 * GIB], footprint)
    (_, small), (_, large) = placement.runs()
    assert footprint.bytes_of(found, small, 2) <= 8 * GIB and footprint.bytes_of(found, large, 1) <= 24 * GIB
    assert len(small) < len(large) / 2
    # Weights alone would let the small card take the whole model.
    assert 4 * found.totals(range(22)).elements < 8 * GIB and 16 * found.totals(small).elements < 8 * GIB


@pytest.mark.parametrize(
    ("device_map", "phrases"),
    [
        ("{0: [0, 0], 5: [7]}", ["[1, 2] are missing", "[0] are repeated", "[7] do not exist", "no device 5"]),
        ('{"encoder": {0: [0, 1, 2]}}', ["this model's decoder"]),
        ("{0: 3}", ["not a list of layers"]),
        ("{0: [0], 0: [1, 2]}", ["twice"]),
        ("{0: [0", ["Cannot read"]),
    ],
)
def test_a_wrong_map_names_every_fault(device_map, phrases):
    with pytest.raises(UserError) as error:
        explicit_placement(anatomy("gpt2", n_layer=3), read_device_map(device_map), 2)
    assert [phrase for phrase in phrases if phrase not in str(error.value)] == []


def test_the_table_says_what_lives_where():
    placement = explicit_placement(anatomy("gpt2", n_layer=3), read_device_map('{"0":[0,1],1:[2]}'), 2)
    _, first, second = placement.table(["cuda:0", "cuda:1"], copies_tied_weights=False).splitlines()
    assert "cuda:0  decoder 0-1" in first and "lm_head" in first
    assert "cuda:1  decoder 2 " in second and second.endswith("transformer.ln_f")


class LongSkip(transformers.GPT2LMHeadModel):
    """Adds the first block's output after the last, past any cut."""

    def forward(self, input_ids, **_):
        states = [self.transformer.wte(input_ids)]
        for block in self.transformer.h:
            states.append(block(states[-1]))
        return transformers.modeling_outputs.CausalLMOutput(logits=self.lm_head(states[-1] + states[1]))


class Repeated(transformers.GPT2LMHeadModel):
    def __init__(self, config):
        super().__init__(config)
        self.transformer.h = nn.ModuleList([self.transformer.h[0]] * 2)


def test_what_cannot_be_split_says_why():
    config = tiny.model("gpt2", n_layer=3).config
    found = trace_anatomy(meta_model(LongSkip, config), TypicalRow())
    with pytest.raises(UserError, match="cannot be cut before decoder layer 2"):
        explicit_placement(found, {0: [0, 1], 1: [2]}, 2)
    with pytest.raises(UserError, match="exactly once"):
        trace_anatomy(meta_model(Repeated, config), TypicalRow())
    with pytest.raises(UserError, match="at most 2 stages"):
        automatic_placement(anatomy("gpt2"), [GIB] * 3, Footprint())


@pytest.mark.parametrize(
    ("kind", "size", "phrase"),
    [
        ("gpt2", 2, "no tensor-parallel plan"),
        ("llama", 4, "num_key_value_heads is 2"),
        ("olmo2", 2, "cannot run tensor-parallel"),
    ],
)
def test_tensor_parallelism_is_refused_where_it_would_not_be_exact(kind, size, phrase):
    with pytest.raises(UserError, match=phrase):
        partition_config(outline(kind), size)


@pytest.mark.parametrize(
    ("values", "ranks", "gpus_per_rank", "expected"),
    [
        ({"strategy": "mp"}, 1, 4, ("mp", True, 4, 8)),
        ({"strategy": "mp", "pipeline_stages": 2}, 2, 2, ("mp", True, 2, 16)),
        ({"strategy": "mp"}, 2, 1, ("mp", False, 2, 8)),
        ({"device_map": "{0: [0], 1: [1]}"}, 4, 0, ("mp", False, 2, 16)),
        ({"pipeline_stages": 2}, 6, 0, ("pipeline", False, 2, 24)),
        ({"strategy": "zero2", "tensor_parallel": 2}, 4, 0, ("tp", False, 2, 16)),
    ],
)
def test_leftover_ranks_become_replicas(values, ranks, gpus_per_rank, expected):
    settings, strategy, _ = choose_strategy(Settings.of(values | {"do_train": True}), ranks, gpus_per_rank)
    assert (strategy.name, strategy.is_in_process, strategy.group_size, settings.global_batch_size) == expected
