"""In half precision, the number of micro-batches does not change the gradient."""

import json
import random
from functools import cache, partial

import pytest
import torch

from ds_toolkit.checkpoints.export import unpack_checkpoint
from tests.support import fault_injection, reference, tiny
from tests.support.half import DTYPES
from tests.support.parity import strategy_flags
from tests.support.ranks import exhaustive, read_json, toolkit, write_lines

pytestmark = pytest.mark.slow

MICRO_BATCHES = 512

# One step of SGD at this rate leaves the gradient in the fp32 weights, far above their rounding.
RATE = 1024.0
# Offloading to NVMe refuses SGD. It sums gradients as offloading to the host does.
LAYOUTS = {
    **{name: (name, {}) for name in ("single", "ddp", "zero1", "zero2", "zero3", "pipeline", "mp", "tp")},
    **{name: (name, {}) for name in ("zero2-offload", "zero3-offload")},
    **{f"{name}-coalesced": (name, {"coalesce_grad_reduction": True}) for name in ("zero2", "zero3")},
    **{f"{name}-coalesced": (name, {"coalesce_grad_reduction": True}) for name in ("zero2-offload", "zero3-offload")},
    "sequence": ("zero2", {"sequence_parallel": 2}),
}
ONE_REPLICA = ("single", "pipeline", "mp", "tp", "sequence")
IN_CI = (("zero2-coalesced", "bf16"), ("pipeline", "fp16"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model with tied embeddings, whose weights both half types hold exactly."""
    path = tmp_path_factory.mktemp("model")
    tiny.model("llama", tie_word_embeddings=True).bfloat16().half().float().save_pretrained(path)
    return path


@cache
def like_rows(count):
    """Rows that differ in a token or two. Their gradients point one way, so that a sum in half precision stalls."""
    draw = random.Random(0)
    common = [draw.randrange(3, tiny.VOCABULARY) for _ in range(8)]
    return torch.tensor([[*common[:6], draw.randrange(3, tiny.VOCABULARY), *common[6:]] for _ in range(count)])


@cache
def plain_gradient(folder, count, precision):
    """Of one PyTorch process with all rows in one batch, under autocast and, in fp16, torch's usual loss scale."""
    model, scale = tiny.load(folder), 2.0**14 if precision == "fp16" else 1.0
    with torch.autocast("cpu", DTYPES.get(precision, torch.bfloat16), enabled=precision != "fp32"):
        loss = model(like_rows(count), labels=like_rows(count)).loss
    (loss * scale).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()]) / scale


@pytest.mark.parametrize(
    ("layout", "precision"),
    [(each, half) if (each, half) in IN_CI else exhaustive(each, half) for each in LAYOUTS for half in DTYPES],
)
def test_512_micro_batches_are_as_near_fp32_as_one(layout, precision, folder, tmp_path, record_property):
    strategy, more = LAYOUTS[layout]
    count = MICRO_BATCHES * (1 if layout in ONE_REPLICA else 2)
    rows = [{"input_ids": row, "labels": row} for row in like_rows(count).tolist()]
    values = {"model_name_or_path": folder, "train_file": write_lines(tmp_path / "rows.jsonl", rows), precision: True}
    values |= {"global_batch_size": count, "per_device_train_batch_size": 1, "share_prefixes": False, "max_steps": 1}
    values |= {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    values |= {"output_dir": tmp_path / "out", "save_strategy": "steps", "save_steps": 1}
    values |= {"coalesce_grad_reduction": False if strategy[:5] in ("zero2", "zero3") else None}
    values |= strategy_flags(strategy, tmp_path) | more
    if strategy.startswith("zero3"):
        # Weights stay gathered through the step, which spares it thousands of collectives.
        config = read_json(values["deepspeed"])
        config["zero_optimization"]["stage3_max_reuse_distance"] = 10**9
        values["deepspeed"].write_text(json.dumps(config))
    injections = (
        partial(fault_injection.count_backward_passes, tmp_path / "passes"),
        partial(fault_injection.start_loss_scale_at, 2.0**14),
        fault_injection.without_memory_count,
    )
    toolkit("train", inject=partial(fault_injection.together, *injections), **values).succeeded()

    for rank in range(values["ranks"]):
        assert len((tmp_path / f"passes.{rank}").read_text()) == MICRO_BATCHES
    assert read_json(tmp_path / "out" / "run.json")["fast_paths"]["coalesced_reduction"] == ("coalesced" in layout)
    (tmp_path / "fp32").mkdir()
    unpack_checkpoint(str(tmp_path / "out" / "checkpoint-1"), tmp_path / "fp32", False, torch.float32)
    found = (reference.weights(tiny.load(folder)) - reference.weights(tiny.load(tmp_path / "fp32"))) / RATE
    exact = plain_gradient(folder, count, "fp32")
    ratio = reference.distance(found, exact) / reference.distance(plain_gradient(folder, count, precision), exact)
    record_property("ratio", ratio)

    assert ratio <= 1.5
