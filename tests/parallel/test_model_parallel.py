"""Stages and tensor shards on ranks equal one plain PyTorch process."""

import json
from itertools import product

import pytest

from ds_toolkit.utils.words import amount
from tests.support import costs, reference, tiny
from tests.support.ranks import exhaustive, read_json, toolkit

pytestmark = pytest.mark.slow

DEEPER = {
    "gpt2": {"n_layer": 4},
    "llama": {"num_hidden_layers": 4, "tie_word_embeddings": True},
    "t5": {"num_layers": 3, "num_decoder_layers": 2},
    "bart": {"encoder_layers": 3},
}


def trained(job, kind, ranks, tolerance=reference.TOLERANCE, **changes):
    values, rows = job(kind, **DEEPER.get(kind, {}))
    values |= changes
    result = costs.train(ranks=ranks, **values)
    # transformers says that these two would be faster with kernels that are not installed.
    assert result.err == "" or kind in ("lfm2", "mamba")
    folders = (values["output_dir"], values["model_name_or_path"])
    reference.assert_same_training(*folders, rows, values.get("lora_rank", 0), tolerance=tolerance)
    return read_json(values["output_dir"] / "run.json"), result.out


# Every model, strategy and layout.
COVERING = [
    ("gpt2", "pipeline", (3, 1)),
    ("llama", "pipeline", (2, 2)),
    ("t5", "mp", (2, 1)),
    ("bart", "pipeline", (2, 1)),
]
ALL = product(DEEPER, ("pipeline", "mp"), ((2, 1), (3, 1), (2, 2)))


@pytest.mark.parametrize(
    ("kind", "strategy", "layout"), [case if case in COVERING else exhaustive(*case) for case in ALL], ids=str
)
def test_stages_equal_one_process(kind, strategy, layout, job):
    stages, replicas = layout
    record, out = trained(job, kind, stages * replicas, strategy=strategy, pipeline_stages=stages)
    assert (record["strategy"], record["layout"]["replicas"]) == (strategy, replicas)
    assert record["fast_paths"].items() >= {("chunked_loss", True), ("packed_rows", True)}, out
    assert f"{amount(tiny.model(kind, **DEEPER[kind]).num_parameters())} parameters" in out
    assert ("one micro-batch in flight" in out) == (strategy == "mp")


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["mbart", "pegasus", "marian", "blenderbot"])
@pytest.mark.parametrize("strategy", ["pipeline", "mp"])
def test_the_bart_family(kind, strategy, job):
    trained(job, kind, 2, strategy=strategy)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "device_map",
    [
        {"encoder": {0: [0], 1: [1, 2]}, "decoder": {1: [0, 1]}},
        {"encoder": {0: [0, 1, 2]}, "decoder": {1: [0, 1]}},
        {"encoder": {0: [0, 1, 2]}, "decoder": {0: [0], 1: [1]}},
    ],
    ids=["in the encoder", "between the stacks", "in the decoder"],
)
def test_cuts_anywhere_with_lora_and_checkpointing(device_map, job):
    options = {"device_map": json.dumps(device_map), "lora_rank": 4, "activation_checkpointing": True}
    record, _ = trained(job, "t5", 2, strategy="pipeline", **options)
    assert record["layout"]["block_devices"].count(0) == sum(len(stack.get(0, ())) for stack in device_map.values())


@pytest.mark.parametrize(
    "kind",
    [
        "gemma2",
        "mixtral",
        *map(exhaustive, ("opt", "mamba", "qwen3", "gpt_neox", "falcon", "bloom", "lfm2", "m2m_100", "umt5")),
    ],
)
def test_more_architectures(kind, job):
    trained(job, kind, 2, strategy="pipeline")


@pytest.mark.parametrize(("kind", "reason"), [("xlm", "cannot be split"), ("gemma3n_text", "not one plain list")])
def test_what_cannot_be_exact_is_refused(kind, reason, job):
    values, _ = job(kind)
    toolkit("train", ranks=2, strategy="pipeline", **values).refused(reason, "zero3")
    assert not values["output_dir"].exists()


@pytest.mark.exhaustive
def test_bf16_follows_fp32(job):
    trained(job, "llama", 2, tolerance=5e-2, strategy="pipeline", bf16=True, activation_checkpointing=True)


@pytest.mark.parametrize(
    ("ranks", "strategy", "kind", "lora_rank"),
    [
        (2, "tp", "qwen3", 0),
        *(exhaustive(*each) for each in ((2, "tp", "llama", 4), (2, "tp", "phi", 4), (4, "zero2", "qwen3", 4))),
        *(exhaustive(4, strategy, "llama", 0) for strategy in ("tp", "zero2")),
    ],
)
def test_tensor_parallel_equals_one_process(ranks, strategy, kind, lora_rank, job):
    record, _ = trained(job, kind, ranks, strategy=strategy, tensor_parallel=2, lora_rank=lora_rank)
    assert (record["strategy"], record["layout"]["replicas"]) == ("tp", ranks // 2)
    assert record["fast_paths"].items() >= {("chunked_loss", True), ("packed_rows", True), ("packed_attention", True)}


def test_a_stage_holds_its_share_and_the_tied_weights(job):
    record, _ = trained(job, "llama", 2, strategy="pipeline", device_map="{0: [0, 1, 2], 1: [3]}")
    model = tiny.model("llama", **DEEPER["llama"])
    block, tied, norm = (4 * reference.weights(model, name).numel() for name in ("layers.0", "embed", "model.norm"))
    assert [rank["parameter_bytes"] for rank in record["ranks"]] == [3 * block + tied, block + tied + norm]
    assert record["training"]["micro_batches"] >= 2 * (8 + 8 + 1)
