"""Naive model parallelism in one process.

Fake tensors on meta:0 and meta:1 catch a misplaced tensor as two GPUs would. For values, cpu:0 and cpu:1 make the same
hooks copy real tensors.
"""

from collections import UserDict
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import ds_toolkit
from ds_toolkit.models.inspect.anatomy import TypicalRow, trace_anatomy
from ds_toolkit.models.inspect.meta_model import meta_model
from ds_toolkit.ops.loss.head_loss import Supervision, summed_loss
from ds_toolkit.ops.loss.logit_transform import record_logit_transform
from ds_toolkit.parallel.device_map import explicit_placement
from ds_toolkit.parallel.dispatch import _InputMover, place
from tests.support import fault_injection, reference, tiny
from tests.support.ranks import exhaustive, flags, read_json, shell, toolkit

FLAT = {"encoder": {0: [0, 1]}, "decoder": {1: [0, 1]}}
SPLIT = {"encoder": {0: [0], 1: [1]}, "decoder": {0: [0], 1: [1]}}
CASES = [("gpt2", {0: [0], 1: [1]}), ("llama", {0: [0], 1: [1]}), ("llama", {1: [0], 0: [1]})]
CASES += [(kind, device_map) for kind in ("t5", "bart") for device_map in (FLAT, SPLIT)]
CASES += [("pegasus", SPLIT), ("marian", SPLIT), ("blenderbot", SPLIT)]
CPUS = ["cpu:0", "cpu:1"]
FAKE = [torch.device("meta:0"), torch.device("meta:1")]


@pytest.fixture
def fake_model():
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:

        def make(kind, device_map, **changes):
            with torch._subclasses.fake_tensor.unset_fake_temporarily():
                model = tiny.model(kind, **changes).eval()
                anatomy = trace_anatomy(meta_model(type(model), model.config), TypicalRow())
            for module in model.modules():
                for slots in (module._parameters, module._buffers):
                    slots.update({name: mode.from_tensor(value) for name, value in slots.items() if value is not None})
            place(model, explicit_placement(anatomy, device_map, 2), FAKE)
            return model

        yield make


class Transfers(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._to_copy.default and result.device != args[0].device:
            self.shapes.append(tuple(result.shape))
        return result


@pytest.mark.parametrize(("kind", "device_map"), CASES)
def test_every_tensor_is_where_it_is_needed(kind, device_map, fake_model):
    model = fake_model(kind, device_map)
    tokens = torch.ones(2, 5, dtype=torch.long)
    output = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens)
    output.loss.backward()
    assert output.logits.device == model.main_device
    assert {parameter.device for parameter in model.parameters()} == set(FAKE)
    assert all(p.grad.device == p.device for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("kind", ["mbart", "phi"])
def test_the_chunked_loss_with_a_head_on_another_device(kind, fake_model):
    model = fake_model(kind, SPLIT if kind == "mbart" else {0: [0], 1: [1]}, tie_word_embeddings=False)
    tokens = torch.ones(2, 5, dtype=torch.long, device=FAKE[0])
    inputs = {"input_ids": tokens, "use_cache": False} | ({"decoder_input_ids": tokens} if kind == "mbart" else {})
    tail = record_logit_transform(model, model.lm_head, inputs)
    summed_loss(model, model, inputs, Supervision(tokens[0], tokens[0]), tail).backward()
    assert model.lm_head.weight.grad.device == FAKE[1]


@pytest.mark.parametrize("kind", ["t5", "bart"])
@pytest.mark.parametrize("shape", ["flat", "split"])
def test_transfers_per_token_do_not_grow_with_depth(kind, shape, fake_model):
    def decode(depth):
        layers, half = list(range(depth)), depth // 2
        decoder = {1: layers} if shape == "flat" else {0: layers[:half], 1: layers[half:]}
        changes = {"num_decoder_layers" if kind == "t5" else "decoder_layers": depth}
        model = fake_model(kind, {"encoder": {0: [0, 1]}, "decoder": decoder}, **changes)
        beams, cache, steps = torch.ones(4, 1, dtype=torch.long, device=model.main_device), None, []
        with torch.no_grad():
            encoded = model.get_encoder()(input_ids=torch.ones(4, 19, dtype=torch.long))
            for _ in range(3):
                with Transfers() as transfers:
                    cache = model(encoder_outputs=encoded, decoder_input_ids=beams, cache=cache, use_cache=True).cache
                steps.append(transfers.shapes)
                cache.reorder_cache(beams[:, 0])
        for part in (cache.self_attention_cache, cache.cross_attention_cache):
            assert [layer.keys.device for layer in part.layers] == [FAKE[d] for d in decoder for _ in decoder[d]]
        assert [shapes.count((4, 19, 32)) for shapes in steps] == [1, 0, 0], "the encoder's output moves once"
        return len(steps[2])

    assert decode(2) == decode(6) <= 6


@pytest.mark.parametrize(("kind", "device_map"), CASES)
def test_training_and_beam_search_through_the_hooks(kind, device_map):
    plain, spread = tiny.model(kind), ds_toolkit.parallelize(tiny.model(kind), device_map, CPUS)
    spread.activation_checkpointing_enable()
    rows = tiny.token_rows(kind)[:5]
    assert reference.train(spread, rows) == [pytest.approx(step, rel=1e-5) for step in reference.train(plain, rows)]
    assert reference.distance(reference.weights(spread), reference.weights(plain)) < reference.TOLERANCE
    prompt = torch.tensor([[5, 6, 7]])
    assert torch.equal(*(model.eval().generate(prompt, num_beams=3, max_new_tokens=6) for model in (plain, spread)))


def test_an_input_changed_in_place_is_copied_again():
    model = ds_toolkit.parallelize(tiny.model("gpt2"), devices=CPUS)
    tokens = torch.tensor([[5, 6, 7]])
    model(tokens)
    tokens[0, 0] = 9
    assert torch.equal(model(tokens).logits, tiny.model("gpt2")(tokens).logits)


def test_saving_and_undoing(tmp_path):
    model = ds_toolkit.parallelize(tiny.model("t5"), devices=CPUS)
    assert model.main_device == torch.device("cpu:0") and "cpu:1" in ds_toolkit.placement_table(model)
    model.save_pretrained(tmp_path)
    assert torch.equal(reference.weights(tiny.load(tmp_path)), reference.weights(model))
    model.generate(torch.tensor([[5]]), max_new_tokens=2)
    ds_toolkit.deparallelize(model)
    assert not hasattr(model.encoder, "_hf_hook")
    assert not hasattr(model, "main_device") and model.lm_head.weight is model.shared.weight
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "replicas", "lora_rank"), [("llama", 1, 0), exhaustive("bart", 2, 0), exhaustive("t5", 2, 4)]
)
def test_the_command_in_one_process_per_replica(kind, replicas, lora_rank, job):
    values, rows = job(kind)
    values |= {"strategy": "mp", "lora_rank": lora_rank, "pipeline_stages": 2}
    if kind != "llama":
        values["device_map"] = str(SPLIT)
    out = (
        toolkit("train", ranks=replicas, inject=partial(fault_injection.cpus_for_gpus, 2 * replicas), **values)
        .succeeded()
        .out
    )
    assert "2 stages in one process" in out and f"cpu:{replicas}" in out
    reference.assert_same_training(values["output_dir"], values["model_name_or_path"], rows, lora_rank)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(
    ("strategy", "kind", "devices"), [("mp", "t5", 1), ("pipeline", "bart", 2), ("tp", "llama", 2)]
)
def test_on_gpus(strategy, kind, devices, job):
    values, rows = job(kind)
    values |= {
        "strategy": strategy,
        "devices": devices,
        "bf16": False,
        "pipeline_stages": 2 if strategy == "mp" else None,
    }
    shell("python", "train.py", *flags(**values)).succeeded()
    reference.assert_same_training(values["output_dir"], values["model_name_or_path"], rows)
    assert read_json(values["output_dir"] / "run.json")["layout"]["devices_per_replica"] == 2


def test_a_mapping_that_blocks_share_stays_one_object():
    shared = UserDict(layer=(torch.ones(2),))
    _, options = _InputMover().bring_inputs(torch.device("meta"), None, (), {"shared": shared, "mask": torch.ones(2)})
    assert options["shared"] is shared
    assert shared["layer"][0].is_meta and options["mask"].is_meta
