"""LoRA and QLoRA on experts that are divided among ranks equal plain peft in one process."""

import json
from functools import partial

import peft
import pytest
import torch

from ds_toolkit import Model
from ds_toolkit.checkpoints.pieces import Window
from tests.support import costs, probes, reference, tiny
from tests.support.experts import COEFFICIENT, layout_flags
from tests.support.ranks import exhaustive, on_ranks, read_json, toolkit

pytestmark = pytest.mark.slow
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
QLORA = {"load_in_4bit": True}


def check(values, rows, tolerance=reference.TOLERANCE, **options):
    """The output must load with plain peft. Returns the reference's trained model."""
    base = partial(
        reference.rounded_to_4_bits if values.get("load_in_4bit") else tiny.load, values["model_name_or_path"]
    )
    names = {"lora_target_modules": "target_modules", "lora_target_parameters": "target_parameters"}
    model = reference.with_lora(base(), 4, **{name: values[flag] for flag, name in names.items() if flag in values})
    if coefficient := values.get("router_aux_loss_coef"):
        options["loss"] = reference.balanced_loss(model.get_base_model(), coefficient)[0]
    reference.assert_same_adapter(values["output_dir"], model, base(), rows, tolerance, **options)
    return model


@pytest.mark.parametrize(
    ("kind", "layout", "flags"),
    [
        ("qwen3_moe", "zero2/2/2", {"router_aux_loss_coef": COEFFICIENT}),
        ("qwen3_moe", "zero3/2/2", QLORA),
        exhaustive("qwen3_moe", "zero1/2/2", QLORA),
        exhaustive("qwen3_moe", "zero2/4/2", QLORA | {"coalesce_grad_reduction": True}),
        exhaustive("qwen3_moe", "zero3/4/2", {"activation_checkpointing": True}),
        exhaustive("qwen3_moe", "zero3-offload/2/2", {"selective_checkpointing": True}),
        exhaustive("qwen3_moe", "zero2/2/2", {"loraplus_lr_ratio": 4}),
        exhaustive("qwen2_moe", "zero2/2/2", QLORA),
        # Transposed weights with biases, in files that stack the experts.
        exhaustive("gpt_oss", "zero3/2/2", {"lora_target_modules": ["q_proj"], "lora_target_parameters": EXPERTS}),
        exhaustive(
            "gpt_oss", "zero2/2/2", QLORA | {"lora_target_modules": ["q_proj"], "lora_target_parameters": EXPERTS}
        ),
    ],
)
def test_adapters_on_divided_experts(kind, layout, flags, job, tmp_path):
    values, rows = job(kind)
    values |= {"lora_rank": 4, "per_device_train_batch_size": 1} | flags
    result = costs.train(**values, **layout_flags(layout, tmp_path))
    model = check(values, rows, ratio_of_b=flags.get("loraplus_lr_ratio", 1))
    assert result.err == "" and any(".experts." in name and "lora_B" in name for name in model.state_dict())


@pytest.mark.parametrize("layout", ["zero2/2/2", exhaustive("zero3/2/2"), exhaustive("zero3/4/2")])
def test_frozen_experts(layout, job, tmp_path):
    values, rows = job("qwen3_moe")
    values |= {"lora_rank": 4, "lora_target_modules": ["q_proj", "v_proj"]}
    toolkit("train", **values, **layout_flags(layout, tmp_path)).succeeded()
    check(values, rows)


@pytest.mark.parametrize(
    ("before", "after", "flags"),
    [
        ("zero2/2/2", "single", QLORA),
        exhaustive("zero3/4/2", "zero3", {}),
        exhaustive("single", "zero2/4/2", {}),
        exhaustive("zero1/2/2", "zero3/4/4", QLORA),
    ],
)
def test_resuming_with_and_without_expert_parallelism(before, after, flags, job, tmp_path):
    values, rows = job("qwen3_moe")
    values |= {"lora_rank": 4, "save_strategy": "steps", "save_steps": 3} | flags
    toolkit("train", **values, **layout_flags(before, tmp_path)).succeeded()
    values |= {"resume_from_checkpoint": values["output_dir"] / "checkpoint-3", "output_dir": tmp_path / "resumed"}
    toolkit("train", **values, **layout_flags(after, tmp_path)).succeeded()
    check(values, rows)


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", ["zero2/2/2", "zero3/2/2"])
def test_an_adapter_is_trained_further(layout, job, tmp_path):
    values, rows = job("qwen3_moe")
    base = partial(tiny.load, values["model_name_or_path"])
    reference.with_lora(base(), 4, init_lora_weights=False).save_pretrained(tmp_path / "adapter")
    toolkit(
        "train", **values | {"model_name_or_path": tmp_path / "adapter"}, **layout_flags(layout, tmp_path)
    ).succeeded()
    model = peft.PeftModel.from_pretrained(base(), tmp_path / "adapter", is_trainable=True)
    reference.assert_same_adapter(values["output_dir"], model, base(), rows)


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", ["zero2/2/2", "zero3/2/2"])
def test_qlora_in_bf16(layout, job, tmp_path):
    values, rows = job("qwen3_moe")
    values |= QLORA | {"lora_rank": 4, "bf16": True}
    toolkit("train", **values, **layout_flags(layout, tmp_path)).succeeded()
    check(values, rows, tolerance=5e-2)


@pytest.mark.exhaustive
def test_a_rank_trains_only_its_share_of_the_adapter(job, tmp_path):
    values, _ = job("qwen3_moe", num_experts=16)
    held = {}
    for size in (1, 2):
        flags = {"output_dir": tmp_path / str(size), "lora_rank": 4, "max_steps": 1, "expert_parallel": size}
        said = toolkit("train", ranks=2, strategy="zero2", **values | flags).succeeded().out
        overview = next(line for line in said.splitlines() if " trained" in line)
        held[size] = read_json(tmp_path / str(size) / "run.json")["ranks"][0]["parameter_bytes"], overview
    assert held[2][0] < 0.7 * held[1][0] and held[2][1] == held[1][1]


@pytest.mark.parametrize(
    ("strategy", "flags"),
    [("zero2", {}), exhaustive("zero3", {}), exhaustive("zero2", QLORA), exhaustive("zero3", QLORA)],
)
def test_a_rank_loads_only_its_own_experts(strategy, flags, model_folder):
    folder = model_folder("qwen3_moe", hidden_size=64, moe_intermediate_size=128, num_experts=16, num_hidden_layers=16)
    out = on_ranks(probes.own_experts_bytes, [str(folder), strategy, flags], ranks=2).succeeded().out
    # One layer's `gate_up_proj` in the files' fp32. Quantising needs it whole, and takes a few times as much.
    largest = 4 * 16 * 256 * 64
    for held, peak, parameters in map(json.loads, out.splitlines()[-2:]):
        assert held < (0.16 if flags else 0.53) * 2 * parameters
        assert peak < held + (5 if flags else 1) * largest


@pytest.mark.exhaustive
@pytest.mark.alone
@pytest.mark.parametrize("strategy", ["zero2", "zero3"])
def test_from_python(strategy, model_folder):
    folder, rows = model_folder("qwen3_moe"), tiny.token_rows("qwen3_moe")
    expected = reference.with_lora(tiny.load(folder), 4)
    reference.train(expected, rows)
    flags = {name: reference.RECIPE[name] for name in ("weight_decay", "adam_beta2", "warmup_steps", "max_grad_norm")}
    flags |= {"devices": 2, "expert_parallel": 2, "strategy": strategy, "lr_scheduler_type": "linear"}
    with Model(tiny.load(folder), lora_rank=4, verbose=False, **flags) as model:
        model.fit(rows, epochs=2, batch_size=11, learning_rate=3e-3, shuffle=False)
    found, expected = (reference.weights(each, "lora_") for each in (model.model, expected))
    assert reference.distance(found, expected) < reference.TOLERANCE


@pytest.mark.parametrize(("start", "stop"), [(0, 30), (1, 29), (3, 4), (7, 20)])
def test_the_pieces_of_a_striped_shard_lie_where_their_values_do(start, stop):
    whole, window = torch.arange(90).view(5, 18), Window((5, 18), 0, 4, 2, stripes=3)
    own = window.cut_from(whole)
    assert torch.equal(own, whole.view(5, 3, 6)[..., 4:].flatten())
    pieces = list(window.pieces("b", own[start:stop], start))
    for piece in pieces:
        height, width = piece.matrix.shape
        assert torch.equal(piece.matrix, whole[piece.row : piece.row + height, piece.column : piece.column + width])
    assert sum(piece.matrix.numel() for piece in pieces) == stop - start
