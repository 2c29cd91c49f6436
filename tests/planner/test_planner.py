"""Plans against real runs, against the ZeRO paper's arithmetic, and as users ask for them."""

import json
import shlex

import pytest

from ds_toolkit.bench.rows import uneven_lengths, write_rows
from ds_toolkit.bench.suite import SUITES
from ds_toolkit.planner.cards import DATASHEETS, datasheet_of
from ds_toolkit.planner.cluster import described, parse_link
from tests.support import encoders, reference, tiny
from tests.support.plans import LLAMA, best
from tests.support.ranks import exhaustive, read_json, shell, toolkit, write_lines


@pytest.fixture
def sized_job(tmp_path):
    """Large enough for small tensors not to matter."""

    def make(model, length):
        has_target = model.startswith("t5")
        rows = write_rows(tmp_path / "rows.jsonl", uneven_lengths(16, (length, length // 2)), 2048, has_target)
        values = {"config_name": SUITES / "models" / f"{model}.json", "train_file": rows, "global_batch_size": 8}
        return values | {"per_device_train_batch_size": 1, "max_steps": 2, "save_strategy": "no", "use_cpu": True}

    return make


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "model", "length", "options"),
    [
        exhaustive("ddp", "t5-5m", 64, {"lora_rank": 4}),
        ("zero2", "llama-5m", 32, {}),
        exhaustive(
            "ddp",
            "t5-5m",
            256,
            {"activation_checkpointing": True, "activation_checkpointing_kwargs": '{"every_n_layers": 3}'},
        ),
        exhaustive("zero3", "llama-5m", 128, {"activation_checkpointing": True}),
        # The fullest moment is the exchange of the head's gradient.
        ("zero3-offload", "llama-5m", 16, {"activation_checkpointing": True}),
        # Here it is while prefetched parameters are copied out of their buffer.
        exhaustive("zero3-offload", "t5-5m", 16, {"activation_checkpointing": True, "lora_rank": 8}),
        ("pipeline", "llama-5m", 128, {}),
        exhaustive("zero2", "llama-5m", 512, {"sequence_parallel": 2, "long_rows": "cut"}),
        exhaustive(
            "zero3",
            "llama-5m",
            512,
            {"sequence_parallel": 2, "tiled_mlp": True, "activation_offloading": True, "long_rows": "cut"},
        ),
        exhaustive("tp", "llama-5m", 256, {"lora_rank": 8, "tiled_mlp": True}),
        ("zero3", "llama-5m", 64, {"load_in_4bit": True, "lora_rank": 8}),
        exhaustive("zero3", "qwen3-moe-9m", 32, {"expert_parallel": 2, "router_aux_loss_coef": 1}),
        exhaustive("zero2", "mixtral-9m", 32, {"expert_parallel": 2}),
        exhaustive("ddp", "llama-5m", 32, {"optim": "adamw_8bit"}),
        exhaustive("zero2", "qwen3-next-7m", 128, {}),
        # Autocast keeps a copy of the experts in bf16, and ZeRO's head has a gradient in fp32.
        exhaustive("ddp", "mixtral-9m", 256, {"bf16": True}),
        exhaustive("zero2", "llama-5m", 128, {"bf16": True}),
        exhaustive("zero3", "llama-5m", 320, {"selective_checkpointing": True}),
        ("ddp", "llama-5m", 320, {"selective_checkpointing": True, "lora_rank": 8}),
        exhaustive("ddp", "llama-5m", 320, {"selective_checkpointing": True, "lora_rank": 8, "bf16": True}),
        exhaustive("ddp", "llama-5m", 320, {"lora_rank": 8, "bf16": True}),
        exhaustive(
            "ddp",
            "llama-5m",
            320,
            {"selective_checkpointing": True, "activation_checkpointing": True}
            | {"activation_checkpointing_kwargs": '{"every_n_layers": 2}'},
        ),
        exhaustive("zero3", "llama-5m", 320, {"torch_compile": True}),
        exhaustive("ddp", "llama-5m", 320, {"torch_compile": True, "lora_rank": 8, "load_in_4bit": True}),
        exhaustive("ddp", "llama-5m", 320, {"torch_compile": True, "selective_checkpointing": True, "bf16": True}),
    ],
)
@pytest.mark.alone
def test_the_plan_is_the_measured_peak(strategy, model, length, options, sized_job, plan, tmp_path):
    values = sized_job(model, length) | options | {"strategy": strategy}
    toolkit("train", ranks=2, plans=True, output_dir=tmp_path / "out", **values).succeeded()
    record = read_json(tmp_path / "out" / "run.json")
    measured = max(rank["peak_bytes"] for rank in record["ranks"])
    (candidate,) = json.loads(plan("--json", devices=2, **values).succeeded().out)["candidates"]
    assert candidate["peak_bytes"] == record["plan"]["predicted_peak_bytes"] == pytest.approx(measured, rel=0.05)
    assert record["plan"]["measured_peak_bytes"] == measured
    assert sum(candidate["parts"].values()) == pytest.approx(candidate["peak_bytes"])


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classification", exhaustive("embedding")])
def test_the_plan_holds_for_encoders(task, model_folder, tmp_path):
    rows = encoders.text_rows("sentence1", "sentence2", count=96, score=[0.1, 0.5, 0.9])
    values = {"task": task, "train_file": write_lines(tmp_path / "rows.jsonl", rows), "output_dir": tmp_path / "out"}
    values |= {"model_name_or_path": model_folder("bert"), "global_batch_size": 48, "per_device_train_batch_size": 16}
    toolkit("train", strategy="single", plans=True, max_steps=2, **values).succeeded()
    plan = read_json(tmp_path / "out" / "run.json")["plan"]
    assert plan["predicted_peak_bytes"] == pytest.approx(plan["measured_peak_bytes"], rel=0.05)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.alone
def test_the_plan_moves_with_the_buckets(sized_job, tmp_path):
    peaks = []
    for bucket in (10**5, 10**7):
        (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2, "reduce_bucket_size": bucket}}))
        folder = tmp_path / str(bucket)
        toolkit(
            "train", deepspeed=tmp_path / "ds.json", plans=True, output_dir=folder, **sized_job("llama-5m", 32)
        ).succeeded()
        peaks.append(read_json(folder / "run.json")["plan"])
        assert peaks[-1]["predicted_peak_bytes"] == pytest.approx(peaks[-1]["measured_peak_bytes"], rel=0.05)
    assert peaks[1]["predicted_peak_bytes"] > 1.1 * peaks[0]["predicted_peak_bytes"]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [exhaustive(1), 2])
def test_auto_finds_what_fits_and_trains_the_same_model(ranks, job, plan):
    values, rows = job("llama", hidden_size=128, intermediate_size=512)
    plain = best(plan("--json", use_cpu=True, devices=ranks, **values))
    assert plain["strategy"] in ("single", "ddp")
    alone = best(plan("--json", use_cpu=True, strategy="single", **values))
    values["memory_limit"] = f"{0.75 * alone['needed_bytes'] / 2**20}MB"
    out = toolkit("train", ranks=ranks, **values).succeeded().out
    record = read_json(values["output_dir"] / "run.json")
    assert record["strategy"] not in ("single", "ddp") and f"auto chose {record['strategy']}" in out
    reference.assert_same_training(values["output_dir"], values["model_name_or_path"], rows)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_auto_splits_a_row_that_nothing_else_holds(job, plan):
    values, rows = job("llama", max_position_embeddings=2048, intermediate_size=128)
    rows[13] = {"input_ids": [5, 6, 7] * 600, "labels": [-100] * 1700 + [5, 6, 7, 8] * 25}
    write_lines(values["train_file"], rows)
    lean = {"tiled_mlp": True, "activation_offloading": True, "strategy": "zero3-offload"}
    unsplit = best(plan("--json", use_cpu=True, devices=2, **lean, **values))
    values["memory_limit"] = f"{0.75 * unsplit['needed_bytes'] / 2**20}MB"
    assert 0 < best(plan("--json", use_cpu=True, devices=2, **lean, **values))["longest_row"] < 1800
    assert "--sequence_parallel 2" in plan(use_cpu=True, devices=2, **lean, **values).out
    assert " sp2 " in toolkit("train", ranks=2, **values).succeeded().out
    reference.assert_same_training(values["output_dir"], values["model_name_or_path"], rows)


@pytest.mark.slow
def test_a_run_that_will_not_fit_is_warned_before_it_loads(job):
    result = toolkit("train", plans=True, strategy="single", memory_limit="0.1MB", **job()[0])
    result.refused("ran out of memory", status=1)
    assert result.out.index("predicted not to fit") < result.out.index("model  ")


@pytest.mark.slow
def test_a_mistake_in_the_flags_is_not_blamed_on_the_model(job):
    result = toolkit("train", plans=True, lora_rank=2, lora_target_modules="nope", **job()[0])
    result.refused("Check --lora_target_modules")
    assert "traced" not in result.out + result.err


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_model_that_cannot_be_traced_trains_without_a_plan(job, plan):
    values = job("switch_transformers")[0] | {"max_steps": 1}
    assert "no plan of this run's memory, so auto takes single" in toolkit("train", **values).succeeded().out
    assert read_json(values["output_dir"] / "run.json")["plan"] is None
    plan(**values).refused("cannot be traced")


@pytest.mark.parametrize(
    ("strategy", "bytes_each", "passing"), [("zero1", 6 + 12 / 8, 2), ("zero2", 2 + 16 / 8, 3), ("zero3", 18 / 8, 2)]
)
def test_model_states_are_those_of_the_zero_paper(strategy, bytes_each, passing, plan, tmp_path):
    """With rows and buffers too small to count, the peak is the paper's, but for gradients of 4 bytes and not 2.

    Beyond that, so many fp32 tensors of the embedding's size are `passing`: whole gradients, or a copy in fp64.
    """
    sizes = dict.fromkeys(("reduce_bucket_size", "stage3_max_live_parameters", "sub_group_size"), 10**5)
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": int(strategy[-1])} | sizes}))
    values = {"config_name": LLAMA, "gpus": "8xA100", "max_length": 2, "deepspeed": tmp_path / "ds.json"}
    answer = json.loads(plan("--json", **values).succeeded().out)
    (candidate,) = answer["candidates"]
    assert candidate["parts"]["optimizer"] == pytest.approx(answer["parameters"] * 12 / 8, rel=1e-3)
    beyond = candidate["peak_bytes"] - bytes_each * answer["parameters"]
    assert 0 <= beyond <= passing * 4 * 32000 * 1024 + 2**21


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_ranking_ends_in_a_command_and_a_file(plan, tmp_path):
    config = tmp_path / "my 'model'.json"
    config.write_text(json.dumps(read_json(LLAMA) | {"num_hidden_layers": 64}))
    values = {"config_name": config, "gpus": "4xA10-8GB", "max_length": 512, "source_prefix": "$(x); "}
    answer = json.loads(plan("--json", output_file=tmp_path / "ds.json", **values).succeeded().out)
    fits = {each["strategy"]: each["fits"] for each in answer["candidates"]}
    assert fits["zero3"] and not fits["ddp"] and answer["speed_basis"] == "datasheets"
    assert [each["fits"] for each in answer["candidates"]] == sorted(each["fits"] for each in answer["candidates"])[
        ::-1
    ]
    first = answer["candidates"][0]
    words = shlex.split(first["command"])
    assert words[:4] == ["ds-toolkit", "train", "--devices", "4"] and str(config) in words and "$(x); " in words
    again = best(plan("--json", *words[4:], gpus="4xA10-8GB"))
    assert (again["strategy"], again["peak_bytes"], again["fits"]) == (first["strategy"], first["peak_bytes"], True)
    assert "zero_optimization" in read_json(tmp_path / "ds.json")
    plan(output_file=tmp_path / "ds.json", strategy="zero2", **values).refused("Choose another --output_file")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_four_bits_are_offered_and_never_taken(plan):
    values = {"config_name": LLAMA, "gpus": "A10-1.1GB", "host_memory": "0.1GB", "max_length": 32, "lora_rank": 4}
    found = json.loads(plan("--json", **values).succeeded().out)
    assert not found["quantised_parameters"] and not found["candidates"][0]["fits"]
    assert found["would_fit"][0].startswith("--load_in_4bit --strategy single")
    assert best(plan("--json", load_in_4bit=True, **values))["fits"]


def test_a_mixture_is_planned_by_its_active_parameters_and_its_traffic(plan):
    values = {"config_name": SUITES / "models" / "mixtral-9m.json", "gpus": "2xA10", "max_length": 512}
    values |= {"per_device_train_batch_size": 1, "global_batch_size": 8, "coalesce_grad_reduction": False}
    found = json.loads(plan("--json", **values).succeeded().out)
    experts = 4 * 8 * 3 * 256 * 256
    assert found["parameters"] - found["active_parameters"] == experts * 6 // 8
    plain, divided = (
        next(each for each in found["candidates"] if each["title"] == title) for title in ("zero1", "zero1 ep2")
    )
    assert "--expert_parallel 2" in divided["command"]
    # On two ranks, ZeRO-1 sends each gradient twice in fp32, and each weight once in bf16. One of a token's two copies
    # goes out and back twice.
    routed = 8 * 512 * 4 * (2 * 256 * 2 // 2) * 4
    assert divided["sent_bytes_per_step"] == pytest.approx(
        plain["sent_bytes_per_step"] - (2 * 4 + 2) * experts + routed, rel=1e-3
    )
    balanced = json.loads(plan("--json", router_aux_loss_coef=0.1, **values).succeeded().out)
    assert "routers of all blocks" in balanced["refused"]["pipeline"]
    slower = next(each for each in balanced["candidates"] if each["title"] == "zero1")
    assert 0.7 < slower["tokens_per_second"] / plain["tokens_per_second"] < 0.9


@pytest.mark.exhaustive
def test_when_nothing_fits_it_says_what_would(plan):
    values = {"config_name": LLAMA, "gpus": "A10-2GB", "host_memory": "2GB", "max_length": 128}
    out = plan(**values).succeeded().out
    assert "Predicted" in out and "This does not fit" in out and "--lora_rank 16 --strategy single" in out
    assert best(plan("--json", lora_rank=16, **values))["fits"]


@pytest.mark.exhaustive
def test_a_plan_gives_the_time_and_the_least_memory(job, plan):
    values, rows = job()
    values |= {"strategy": "single", "per_device_train_batch_size": 8}
    roomy = best(plan("--json", gpus="A100", **values))
    tokens = values["num_train_epochs"] * sum(len(row["input_ids"]) for row in rows)
    assert roomy["seconds_to_finish"] * roomy["tokens_per_second"] == pytest.approx(tokens)
    tight = best(plan("--json", gpus="A100-100MB", **values))
    assert tight["least_bytes"] < tight["needed_bytes"] + tight["allowance_bytes"] and roomy["least_bytes"] is None
    least = values | {"per_device_train_batch_size": 1, "activation_checkpointing": True}
    fits = [
        best(plan("--json", gpus=f"A100-{tight['least_bytes'] / 2**20 + more}MB", **least))["fits"]
        for more in (-0.01, 0.01)
    ]
    assert fits == [False, True]


def test_a_pasted_command_stops_until_it_has_a_model_and_data(model_folder, plan):
    out = plan(config_name=model_folder("llama"), lora_rank=4, strategy="single", gpus="A100").succeeded().out
    command = out.splitlines()[-1].replace("ds-toolkit", "echo")
    assert "Set MODEL and TRAIN_FILE" in out and shell("sh", "-c", command).status
    words = shell("sh", "-c", command, environment={"MODEL": "my model", "TRAIN_FILE": "a.csv"}).succeeded().out
    assert "--model_name_or_path my model --train_file a.csv" in words and "--config_name" not in words


def test_unequal_cards_get_unequal_stages(plan):
    values = {"config_name": LLAMA, "gpus": "4GB,24GB", "max_length": 512, "per_device_train_batch_size": 2}
    assert not best(plan("--json", strategy="ddp", **values))["fits"]
    assert best(plan("--json", strategy="mp", **values))["fits"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_targets_attention_kernel_counts(plan):
    """Without flash attention, a block keeps keys and values for every head and its output twice, but no scores."""
    values = {"config_name": LLAMA, "strategy": "zero1", "fp16": True, "max_length": 2048}
    values |= {"per_device_train_batch_size": 8}
    old, new = (best(plan("--json", gpus=name, **values))["parts"]["activations"] for name in ("V100", "A100"))
    blocks, tokens, width, shared_width = 24, 8 * 2048, 1024, 512
    assert old - new == pytest.approx(2 * blocks * tokens * (2 * (width - shared_width) + width), rel=1e-3)


@pytest.mark.parametrize("kind", ["bart", "mixtral", "lfm2"])
def test_other_architectures_have_every_parameter_and_gradient(kind, model_folder, plan):
    values = {"model_name_or_path": model_folder(kind), "strategy": "single", "use_cpu": True, "max_length": 2}
    values |= {
        "per_device_train_batch_size": 1,
        "global_batch_size": 2,
        "max_target_length": 2 if kind == "bart" else None,
    }
    parts, weights = best(plan("--json", **values))["parts"], 4 * reference.weights(tiny.model(kind)).numel()
    assert (parts["parameters"], parts["optimizer"]) == (weights, 2 * weights) and parts["gradients"] >= weights


def test_a_stage_with_nothing_to_train_rules_the_pipeline_out(model_folder, plan):
    values = {"model_name_or_path": model_folder("llama"), "gpus": "4xT4", "lora_rank": 2}
    answer = json.loads(plan("--json", lora_target_modules="layers.1.mlp.up_proj", **values).succeeded().out)
    assert answer["refused"].keys() >= {"pipeline"} and answer["candidates"][0]["fits"]


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.alone
def test_calibration_changes_the_speed_and_not_the_memory(model_folder):
    values = {"model_name_or_path": model_folder("llama"), "strategy": "ddp", "use_cpu": True, "devices": 2}
    assumed, measured = (
        json.loads(toolkit("plan", "--json", *words, **values).succeeded().out) for words in ((), ("--calibrate",))
    )
    assert (assumed["speed_basis"], measured["speed_basis"]) == ("datasheets", "calibrated")
    (before,), (after,) = assumed["candidates"], measured["candidates"]
    assert after["peak_bytes"] == before["peak_bytes"] and 0 < after["tokens_per_second"] != before["tokens_per_second"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_one_process_a_node_gets_a_launcher_that_leaves_it_all_gpus(plan):
    values = {"config_name": SUITES / "models" / "llama-5m.json", "gpus": "8GB,24GB", "nodes": 2, "max_length": 64}
    command = best(plan("--json", strategy="mp", pipeline_stages=2, **values))["command"]
    assert command.startswith("torchrun --nnodes 2 --nproc_per_node 1")


def test_hardware_in_words():
    cluster = described("2xV100-32GB, rtx 4090,8GB", nodes=2)
    assert [(each.name, each.memory_bytes >> 30) for each in cluster.devices[:4]] == [
        *[("V100", 32)] * 2,
        ("RTX4090", 24),
        ("GPU", 8),
    ]
    assert [(each.name, each.memory_bytes >> 30) for each in described("2x4090,4096MB", 1).devices[1:]] == [
        ("RTX4090", 24),
        ("GPU", 4),
    ]
    assert cluster.per_node == 4 and parse_link("200Gb/s", "") == parse_link("25GB/s", "")


@pytest.mark.parametrize(
    ("values", "phrase"),
    [
        ({"gpus": "8xV10"}, "one of T4, V100"),
        ({"gpus": "2x5050"}, "no datasheet of RTX5050"),
        ({"gpus": "8x"}, "Write it as"),
        ({"gpus": "0xA100"}, "Write it as"),
        ({"gpus": "A100", "optim": "adamw_hf"}, "not supported"),
        ({"gpus": "A100", "devices": 2}, "Drop one"),
        ({"nodes": "0"}, "at least 1"),
        ({"activation_checkpointing_kwargs": '{"every_n_layers": 0}'}, "every_n_layers is 0"),
        ({"interconnect": "fast"}, "such as 25GB/s"),
        ({"gpus": "3xA100", "strategy": "tp"}, "divides it"),
    ],
)
def test_mistakes(values, phrase, plan):
    plan(config_name=LLAMA, **values).refused(phrase)


@pytest.mark.parametrize(
    ("name", "sheet"),
    [
        ("NVIDIA A100 80GB PCIe", "A100"),
        ("Tesla V100-SXM2-16GB", "V100"),
        ("NVIDIA GeForce RTX 3090", "RTX3090"),
        ("NVIDIA L40S", "L40S"),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA T400", None),
        ("NVIDIA H100 PCIe", None),
    ],
)
def test_a_card_gets_its_own_datasheet_or_none(name, sheet):
    assert datasheet_of(name) is DATASHEETS.get(sheet)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_gradients_are_exchanged_once_a_step_only_where_there_is_room(sized_job, plan):
    values = sized_job("llama-5m", 128) | {"strategy": "zero3", "devices": 2}
    roomy, least = (best(plan("--json", **values, coalesce_grad_reduction=flag)) for flag in (None, False))
    assert roomy["coalesce_grad_reduction"] and roomy["sent_bytes_per_step"] < least["sent_bytes_per_step"]
    tight = best(plan("--json", **values, memory_limit=f"{1.1 * least['needed_bytes'] / 1e6:.0f}MB"))
    assert tight["fits"] and not tight["coalesce_grad_reduction"]
