"""The chunked loss and packed rows against each model's own loss, a row at a time."""

import pytest
import torch
import transformers
from accelerate.utils import convert_outputs_to_fp32
from torch import nn
from transformers.models.mixtral import modeling_mixtral

from ds_toolkit.compat.torch.tensor_memory import TensorLedger
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import Tokens
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.ops.attention import paired_packing
from ds_toolkit.ops.attention.pack import lay_out
from ds_toolkit.ops.attention.packing import rows_of
from ds_toolkit.ops.loss import head_loss
from ds_toolkit.ops.loss.logit_transform import record_logit_transform
from ds_toolkit.tasks.causal_lm import CausalLM
from tests.support import reference, tiny
from tests.support.tasks import assert_exact, collated, fast_paths, gradients, loss_of, run_checks, verified

PADDED = ("m2m_100", "bloom")
SAMPLED_PADDED = ("gemma2", "lfm2")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(head_loss.CHUNK_ELEMENTS, "cpu", 7 * tiny.VOCABULARY)


def batch_of(passes, rows):
    return collated(passes, [passes.task.encoder.encode(Tokens(**row)) for row in rows])


@pytest.mark.parametrize("kind", tiny.CONFIGS)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_loss_and_gradient_are_the_models_own(kind, smoothing):
    model = tiny.model(kind)
    passes, notices = verified(model, label_smoothing_factor=smoothing)
    taken = {name for name, obstacle in fast_paths(passes).items() if obstacle is None}
    of_decoders = ["packed_attention", "shared_prefixes", *["shared_cache"] * (kind not in SAMPLED_PADDED)]
    packed = ["packed_rows", *of_decoders * (not model.config.is_encoder_decoder)]
    assert taken == {"chunked_loss", *packed * (kind not in PADDED)}
    assert len(notices) == (kind in PADDED)
    assert_exact(passes, model, tiny.token_rows(kind, 9), smoothing)


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoder_decoder_attends_in_padded_bands_as_on_a_gpu(kind, monkeypatch):
    monkeypatch.setitem(paired_packing.BAND_FILL, "cpu", 0.3)
    model = tiny.model(kind)
    passes, _ = verified(model)
    assert passes.model.paths.packs
    assert_exact(passes, model, tiny.token_rows(kind, 13))


def test_a_pack_with_as_many_source_as_target_tokens():
    model = tiny.model("t5")
    rows = [{"input_ids": [5, 6, 7], "labels": [8]}, {"input_ids": [9], "labels": [10, 11, 12]}]
    assert_exact(verified(model)[0], model, rows)


def test_no_bias_has_the_size_of_the_whole_pack():
    model = tiny.model("t5")
    passes, _ = verified(model)
    batch = batch_of(passes, [{"input_ids": [5] * 10, "labels": [6] * 10}] * 200)
    with torch.no_grad(), TensorLedger() as ledger:
        loss_of(passes, batch, training=False)
    assert passes.model.paths.packs and ledger.peak_bytes(without=()) < 4 * 2000**2 / 2


@pytest.mark.parametrize("kind", ["llama", "bloom", "t5", "mbart"])
def test_an_idle_rank_has_a_zero_gradient_for_every_parameter(kind):
    model = tiny.model(kind)
    passes, _ = verified(model)
    loss = loss_of(passes, collated(passes, [])).total
    assert loss.item() == 0
    assert not gradients(model, loss).any()


def test_a_packed_row_ignores_its_neighbour():
    model = tiny.model("gpt2")
    verified(model)
    packs = [lay_out([lead, [7, 8, 9, 10]], [0, 0]) for lead in ([4, 5, 6], [9, 9, 9])]
    with rows_of(model, packs[0][1], set()):
        first, second = (model(**inputs, use_cache=False).logits for inputs, _, _ in packs)
    assert torch.equal(first[0, 3:], second[0, 3:]) and not torch.equal(first[0, :3], second[0, :3])


class Reshaped(transformers.LlamaForCausalLM):
    """A model with its own idea of what follows the head."""

    def forward(self, input_ids, labels=None, **options):
        output = super().forward(input_ids, **options)
        output.logits = self.finish(output.logits)
        loss = None if labels is None else self.loss_function(output.logits, labels, tiny.VOCABULARY)
        return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=output.logits)


@pytest.mark.parametrize("finish", ["trained temperature", "running mean", "wrapped head"])
def test_what_cannot_be_chunked_falls_back_and_stays_exact(finish):
    model = Reshaped(tiny.model("llama").config)
    model.finish = lambda logits: logits
    if finish == "trained temperature":
        model.temperature = nn.Parameter(torch.zeros(()))
        model.finish = lambda logits: logits * model.temperature.exp()
    elif finish == "running mean":
        model.finish = lambda logits: logits + logits.cumsum(dim=1)
    else:
        model.lm_head = nn.Sequential(model.lm_head, nn.Tanh())
    passes, notices = verified(model)
    assert "full logits" in notices[0] and fast_paths(passes)["chunked_loss"] in notices[0]
    assert_exact(passes, model, tiny.token_rows("llama", 5))


@pytest.mark.parametrize(("kind", "operations"), [("llama", 0), ("cohere", 1)])
def test_a_last_cast_to_fp32_is_not_replayed_on_the_chunks(kind, operations):
    model = tiny.model(kind)
    # As accelerate prepares a model for mixed precision.
    model.forward = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model.forward))
    assert len(record_logit_transform(model, model.lm_head, {"input_ids": torch.tensor([[3, 4]])})) == operations


def test_a_loss_that_depends_on_the_batch_is_refused():
    model = tiny.model("llama")
    model.loss_function = lambda logits, **_: logits.square().mean()
    with pytest.raises(UserError, match="not the cross-entropy"):
        verified(model)


def test_another_balancing_loss_than_the_usual_one_is_refused(monkeypatch):
    monkeypatch.setattr(modeling_mixtral, "load_balancing_loss_func", lambda logits, *_: logits[0].square().mean())
    with pytest.raises(UserError, match="not the usual one"):
        verified(tiny.model("mixtral"), router_aux_loss_coef=0.1)


def test_a_model_whose_rows_affect_each_other_is_refused():
    model = Reshaped(tiny.model("llama").config)
    model.finish = lambda logits: logits + logits.mean(dim=0)
    with pytest.raises(UserError, match="beside other rows"):
        verified(model)


def test_a_model_that_sees_the_future_is_refused():
    config = transformers.BertConfig(vocab_size=259, hidden_size=32, num_hidden_layers=1, num_attention_heads=4)
    task = CausalLM.build(ModelSource(None, None, config, None, Head.CAUSAL_LM), Settings(), None)
    with pytest.raises(UserError, match="sees later tokens"):
        run_checks(task, transformers.BertLMHeadModel(config))


def test_the_full_logits_never_exist(monkeypatch):
    vocabulary, length = 20_000, 1000
    monkeypatch.setitem(head_loss.CHUNK_ELEMENTS, "cpu", 20 * vocabulary)
    model = tiny.model("llama", vocab_size=vocabulary)
    passes, _ = verified(model)
    batch = batch_of(passes, [{"input_ids": [5] * (length // 10), "labels": None}] * 10)
    with TensorLedger() as ledger:
        loss_of(passes, batch).total.backward()
    assert 0 < ledger.peak_bytes(without=()) < 4 * vocabulary * length / 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_gradients_reach_fp32_weights(dtype):
    model = tiny.model("phi")
    passes, _ = verified(model)
    rows = tiny.token_rows("phi", 5)
    expected = gradients(model, sum(reference.row_loss(model, row)[0] for row in rows))
    with torch.autocast("cpu", dtype):
        loss = loss_of(passes, batch_of(passes, rows)).total
    assert reference.distance(gradients(model, loss), expected) < 5e-2
