"""The real command on a GPU equals one plain process on the CPU. With --rehearse, the same launches run on the CPU."""

import json
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from ds_toolkit.models.inspect.plain_decoders import PLAIN_DECODERS
from ds_toolkit.utils import hardware
from tests.support import experts, grpo_case, reference, tiny, vision
from tests.support.parity import FP16_TOLERANCE, check, shipped_config
from tests.support.preference_case import Case
from tests.support.ranks import flags, read_json, read_lines, shell, write_lines

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
# bf16 keeps 8 bits.
TOLERANCES = {"fp32": reference.TOLERANCE, "bf16": 5e-2, "fp16": FP16_TOLERANCE}
_AS_LONG_RUN = """
import sys
from ds_toolkit.cli.main import main
from ds_toolkit.planner import compilation
compilation.WORTHWHILE_MINUTES = 0
sys.exit(main(["train", *sys.argv[1:]]))
"""


@pytest.fixture
def train(job, device, tmp_path):
    """Trains, holds the result against the reference, and returns run.json."""

    def run(strategy, precision, kind="llama", devices=None, environment=None, is_tree=False, check=check, **options):
        program = ("-c", _AS_LONG_RUN) if options.pop("is_long", False) else ("train.py",)
        if precision == "bf16" and device.type == "cuda" and not hardware.has_fast_bf16(device):
            pytest.skip("needs an Ampere GPU")
        # Qwen2's tokenizer class adds a token of its own, which needs room.
        values, rows = job(kind, vocab_size=tiny.VOCABULARY + 1) if kind == "qwen2" else job(kind)
        if is_tree:
            write_lines(values["train_file"], rows := tiny.tree_rows())
        values |= {"deepspeed": shipped_config(strategy, tmp_path)} if "zero" in strategy else {"strategy": strategy}
        values |= {"devices": devices or (1 if strategy == "single" else min(2, torch.cuda.device_count() or 1))}
        values |= {
            "bf16": precision == "bf16",
            "fp16": precision == "fp16",
            "per_device_train_batch_size": 2,
            **options,
        }
        shell("python", *program, *flags(**values), timeout=500, environment=environment).succeeded()
        check(values, rows, tolerance=TOLERANCES[precision])
        record = read_json(values["output_dir"] / "run.json")
        assert (record["hardware"]["device_type"], record["precision"]) == (device.type, precision)
        return record

    return run


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("strategy", ["zero3-offload", "single", "zero2", "zero3"])
def test_strategy(strategy, precision, train, device):
    paths = train(strategy, precision)["fast_paths"]
    assert paths["chunked_loss"] and paths["packed_rows"]
    is_ampere_or_later = hardware.has_fast_bf16(device)
    assert paths["fused_loss"] == is_ampere_or_later
    assert paths["packed_attention"] == (device.type == "cpu" or (is_ampere_or_later and precision != "fp32"))


def test_steps_that_overflow_fp16_run_again(train, tmp_path):
    """The first scale overflows, and a higher one is tried after every good step."""
    config = read_json(shipped_config("zero2", tmp_path))
    config["fp16"] |= {"initial_scale_power": 22, "loss_scale_window": 1}
    (tmp_path / "overflowing.json").write_text(json.dumps(config))
    record = train("zero2", "fp16", deepspeed=tmp_path / "overflowing.json")
    log = read_lines(tmp_path / "out" / "metrics.jsonl")
    assert log[0]["repeats"] > 1 and log[0]["loss_scale"] == 2.0 ** (22 - log[0]["repeats"])
    assert record["loss_scale"]["repeats"] == sum(line["repeats"] for line in log) > log[0]["repeats"]


@pytest.mark.parametrize(("strategy", "kind"), [("single", "qwen3_moe"), ("zero3", "mixtral")])
def test_a_mixture_in_bf16(strategy, kind, train):
    """A GPU's kernels round by each expert's row count, which must not cost a fast path. `single` uses autocast."""
    record = train(strategy, "bf16", kind)
    kept = ("chunked_loss", "packed_rows", "packed_attention", "shared_prefixes")
    assert all(record["fast_paths"][name] for name in kept), record["fast_paths_off"]


@pytest.mark.parametrize(("strategy", "precision"), [("zero3", "bf16"), ("single", "fp32")])
def test_shared_prefixes(strategy, precision, train):
    assert train(strategy, precision, "mistral", is_tree=True)["training"]["shared_tokens"]


@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs the `bitsandbytes` extra")
@pytest.mark.parametrize(
    ("strategy", "kind", "is_long"),
    [("single", "llama", True), ("zero3", "llama", False), ("zero3", "qwen3_moe", False)],
)
def test_qlora(strategy, kind, is_long, train):
    """The reference is quantised on the CPU, whose kernel may round a few values the other way."""

    def against_the_rounded_base(values, rows, tolerance):
        base = partial(reference.rounded_to_4_bits, values["model_name_or_path"])
        reference.assert_same_adapter(values["output_dir"], reference.with_lora(base(), 4), base(), rows, tolerance)

    train(strategy, "bf16", kind, check=against_the_rounded_base, load_in_4bit=True, lora_rank=4, is_long=is_long)


@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs the `bitsandbytes` extra")
def test_8_bit_adamw(train):
    """Only the head is large enough for state in 8 bits, so the run stays close to plain AdamW."""
    train("single", "bf16", optim="paged_adamw_8bit")


@pytest.mark.parametrize(("strategy", "precision", "divides"), [("zero3", "fp32", False), ("zero2", "bf16", True)])
def test_the_balancing_loss(strategy, precision, divides, train, device):
    if divides and device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    options = {"devices": 2, "expert_parallel": 2} if divides else {}
    train(
        strategy,
        precision,
        "qwen3_moe",
        check=experts.check,
        router_aux_loss_coef=experts.COEFFICIENT,
        **options,
    )


@pytest.mark.parametrize(
    ("method", "strategy", "precision"),
    [("dpo-sft", "zero3", "fp32"), ("kto", "single", "fp32"), ("reward", "zero2", "fp32"), ("mixed", "zero3", "bf16")],
)
def test_preferences_and_a_teacher(method, strategy, precision, job, model_folder, device, tmp_path):
    if precision == "bf16" and device.type == "cuda" and not hardware.has_fast_bf16(device):
        pytest.skip("needs an Ampere GPU")
    run = Case(method, "llama", job, model_folder, tmp_path)
    words = flags(strategy=strategy, devices=1, bf16=precision == "bf16", **run.values)
    shell("python", "train.py", *words, timeout=500).succeeded()
    run.check(tolerance=TOLERANCES[precision])


@pytest.mark.parametrize(
    ("method", "strategy", "precision"),
    [("grpo", "single", "fp32"), ("iterated", "zero3", "fp32"), ("dapo", "single", "bf16")],
)
def test_grpo_on_its_own_samples(method, strategy, precision, job, device):
    if precision == "bf16" and device.type == "cuda" and not hardware.has_fast_bf16(device):
        pytest.skip("needs an Ampere GPU")
    run = grpo_case.Case(method, "llama", job)
    words = flags(strategy=strategy, devices=1, bf16=precision == "bf16", **run.values)
    shell("python", "train.py", *words, timeout=500).succeeded()
    run.check(tolerance=TOLERANCES[precision])


def test_recovery_from_a_real_lack_of_memory(job, device, tmp_path):
    """The allocator is limited to halfway between what whole steps take and what single rows do."""
    values, rows = job(intermediate_size=2**16)
    values |= {"strategy": "single", "bf16": False}

    def run(name, **options):
        shell(
            "python", "train.py", *flags(**values | {"output_dir": tmp_path / name} | options), timeout=500
        ).succeeded()
        return read_json(tmp_path / name / "run.json")

    peaks = [
        run(str(size), per_device_train_batch_size=size, max_steps=2)["ranks"][0]["peak_bytes"] for size in (1, 11)
    ]
    limit = f"{sum(peaks) / 2 / 2**20:.0f}MB"
    record = run("out", per_device_train_batch_size=11, memory_limit=limit, auto_find_batch_size=True)
    assert record["recoveries"] and record["settings"]["per_device_train_batch_size"] < 11
    check(values, rows)


def test_a_hybrid(train):
    train("zero3", "fp32", "qwen3_next")


def test_padded_rows(train):
    assert not train("zero2", "fp32", "bloom")["fast_paths"]["packed_rows"]


def test_a_packed_encoder_decoder(train):
    assert train("zero2", "fp32", "t5")["fast_paths"]["packed_rows"]


@pytest.mark.parametrize(
    ("strategy", "precision", "lora_rank"), [("single", "bf16", 0), ("zero3", "fp32", 4), ("zero3", "bf16", 4)]
)
def test_compiled(strategy, precision, lora_rank, train):
    record = train(strategy, precision, torch_compile=True, lora_rank=lora_rank, is_tree=True)
    assert record["training"]["shared_tokens"]
    assert record["training"]["graphs_compiled"].keys() in ({"1"}, {"1", "2"})


@pytest.mark.parametrize(
    ("kind", "strategy", "precision"),
    [*((kind, "single", "bf16") for kind in PLAIN_DECODERS), ("llama", "zero3", "bf16"), ("qwen3", "zero2", "fp16")],
)
def test_a_long_run_compiles_by_itself(kind, strategy, precision, train, device):
    record = train(strategy, precision, kind, is_long=True)
    assert record["fast_paths"]["torch_compile"] == hardware.has_fast_bf16(device)
    # Gemma 3 has two kinds of attention.
    assert sum(record["training"]["graphs_compiled"].values()) <= 2


def test_compiled_lora_with_dropout_learns_from_one_graph(train, tmp_path):
    record = train("single", "bf16", torch_compile=True, lora_rank=4, lora_dropout=0.1, check=lambda *_, **__: None)
    losses = [line["loss"] for line in read_lines(tmp_path / "out" / "metrics.jsonl")]
    assert record["training"]["graphs_compiled"] == {"1": 1}
    assert all(later < earlier for earlier, later in zip(losses[:3], losses[3:], strict=True))


@pytest.mark.skipif(not (find_spec("liger_kernel") and find_spec("triton")), reason="needs the `liger` extra")
@pytest.mark.parametrize(("strategy", "lora_rank"), [("single", 0), ("zero3", 4)])
def test_liger(strategy, lora_rank, train, device):
    """Triton's interpreter has no bf16."""
    on_cpu = device.type == "cpu"
    precision = "fp32" if on_cpu or lora_rank else "bf16"
    environment = {"TRITON_INTERPRET": "1"} if on_cpu else None
    record = train(strategy, precision, environment=environment, use_liger_kernel=True, lora_rank=lora_rank)
    assert record["fast_paths"]["liger_kernels"], record["fast_paths_off"]


@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
def test_two_ranks_over_gloo(strategy, train):
    """On one card they share it, which shows what sharding does there. NCCL refuses that."""
    assert train(strategy, "fp32", devices=2, ddp_backend="gloo")["world_size"] == 2


def test_long_rows(train):
    """Two ranks that share a card need gloo."""
    options = {"sequence_parallel": 2, "tiled_mlp": True, "activation_offloading": True}
    backend = "gloo" if torch.cuda.device_count() < 2 else None
    assert train("zero3", "bf16", devices=2, ddp_backend=backend, **options)["fast_paths"]["tiled_mlp"]


@pytest.mark.parametrize(("kind", "strategy"), [("idefics3", "zero3"), ("qwen2_5_vl", "single")])
def test_images(kind, strategy, device, tmp_path):
    """In bf16, the first step's loss. The CPU's tests hold the rest."""
    folder, rows = vision.save(tmp_path / kind, kind), vision.chats(tmp_path)
    values = reference.RECIPE | {"model_name_or_path": folder, "strategy": strategy, "freeze_vision_tower": False}
    values |= {"train_file": write_lines(tmp_path / "rows.jsonl", rows), "output_dir": tmp_path / "out"}
    values |= {"bf16": device.type == "cpu" or hardware.has_fast_bf16(device)}
    shell("python", "train.py", *flags(**values), timeout=500).succeeded()
    expected = vision.Reference(folder).supervised(vision.load(folder), rows[:11]).item()
    assert read_lines(tmp_path / "out" / "metrics.jsonl")[0]["loss"] == pytest.approx(
        expected, rel=TOLERANCES["bf16"] / 10
    )


def test_more_ranks_than_gpus_are_refused(job, device):
    if device.type == "cpu":
        pytest.skip("CPU ranks may be any number")
    words = flags(strategy="ddp", devices=torch.cuda.device_count() + 1, **job()[0])
    shell("python", "train.py", *words).refused("one rank per GPU")
