"""What a run shows and leaves: the folder, the measured memory, adapters."""

import json

import peft
import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ds_toolkit.config.settings import Settings
from ds_toolkit.models.load.build import build_model
from ds_toolkit.models.source import open_model
from tests.support import reference, tiny
from tests.support.probes import loaded_bytes
from tests.support.ranks import exhaustive, on_ranks, read_json, read_lines, toolkit, write_lines

pytestmark = pytest.mark.slow


def test_the_output_folder_and_the_screen(job):
    values, _ = job()
    values |= {
        "logging_steps": 4,
        "report_to": "tensorboard",
        "sample_prompt": "[bold]$x\x1b[2J",
        "generation_max_length": 2,
    }
    result = toolkit("train", ranks=2, strategy="zero3", draws=True, **values).succeeded()
    folder = values["output_dir"]
    assert result.out.count("zero3 on 2 CPU ranks") == 1 and result.out.count("step 4/6") == 1
    assert "[bold]$x\\x1b[2J" in result.out and "tokens/s" in result.out and result.err == ""

    lines = read_lines(folder / "metrics.jsonl")
    record = read_json(folder / "run.json")
    assert [line["step"] for line in lines] == [4, 6]
    assert sum(line["tokens"] for line in lines) == record["training"]["tokens"]
    assert sum(line["seconds"] for line in lines) == pytest.approx(record["training"]["seconds"])
    assert record["format_version"] == 1 and record["settings"]["adam_beta1"] == 0.9
    assert record["deepspeed_config"]["zero_optimization"]["stage"] == 3 and '"auto"' not in json.dumps(record)
    assert record["versions"]["torch"] == torch.__version__ and record["hardware"]["device_type"] == "cpu"
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    events = EventAccumulator(str(next(folder.rglob("events.out.*")))).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx([line["loss"] for line in lines])

    assert tiny.load(folder).config.use_cache
    assert transformers.AutoTokenizer.from_pretrained(folder).eos_token == "</s>"
    assert (folder / "model.safetensors").stat().st_mode == (folder / "config.json").stat().st_mode


@pytest.mark.exhaustive
@pytest.mark.alone
def test_sharding_is_measured(job, tmp_path):
    values, _ = job("llama", hidden_size=256, intermediate_size=512)
    weights = 4 * reference.weights(tiny.load(values["model_name_or_path"])).numel()

    def fullest(strategy, ranks):
        folder = tmp_path / f"{strategy}-{ranks}"
        toolkit("train", ranks=ranks, strategy=strategy, max_steps=2, **values | {"output_dir": folder}).succeeded()
        measured = read_json(folder / "run.json")["ranks"]
        assert len(measured) == ranks
        assert all(rank["process_peak_bytes"] > rank["peak_bytes"] > held(rank) for rank in measured)
        return max(measured, key=held)

    def held(rank):
        return rank["parameter_bytes"] + rank["optimizer_bytes"]

    ddp = fullest("ddp", 2)
    assert (ddp["parameter_bytes"], ddp["optimizer_bytes"]) == (weights, pytest.approx(2 * weights, rel=1e-3))
    # Weights, two moments, and the gradients once.
    assert 4 * weights <= ddp["peak_bytes"] < 5 * weights
    assert 3 * weights / 2 <= held(fullest("zero3", 2)) <= 0.7 * held(ddp)
    assert 3 * weights / 3 <= held(fullest("zero3", 3)) <= 0.5 * held(ddp)

    on_device, offloaded = fullest("zero2", 2), fullest("zero2-offload", 2)
    assert on_device["optimizer_bytes"] >= weights and on_device["host_bytes"] == 0
    assert offloaded["optimizer_bytes"] == 0 and offloaded["host_bytes"] >= 1.5 * weights
    assert offloaded["peak_bytes"] < on_device["peak_bytes"]
    assert held(fullest("zero3-offload", 2)) < 0.01 * held(ddp)


@pytest.mark.alone
def test_zero3_shards_weights_as_they_load(job):
    folder = job("llama", hidden_size=256, intermediate_size=512, num_hidden_layers=8)[0]["model_name_or_path"]
    peaks = [float(line) for line in on_ranks(loaded_bytes, [str(folder)], ranks=2).succeeded().out.split()]
    assert len(peaks) == 2 and all(0.5 <= share < 0.6 for share in peaks)


@pytest.mark.parametrize(
    ("strategy", "kind"),
    [
        ("zero3", "gpt2"),
        exhaustive("zero3", "bart"),
        exhaustive("ddp", "llama"),
        exhaustive("zero2", "t5"),
        exhaustive("pipeline", "bart"),
    ],
)
@pytest.mark.exhaustive
def test_lora_with_added_tokens_reloads_and_merges(strategy, kind, job, tmp_path):
    values, _ = job(kind)
    write_lines(values["train_file"], [{"prompt": f"<new>{n}", "completion": "<other>"} for n in range(5)])
    values |= {"add_tokens": ["<new>", "<other>"], "lora_rank": 2, "validation_file": values["train_file"]}
    scores = json.loads(
        toolkit("train", "--json", "--prediction_loss_only", ranks=2, strategy=strategy, **values).succeeded().out
    )
    adapter, merged = values["output_dir"], tmp_path / "merged"
    toolkit("export", adapter, output_dir=merged).succeeded()
    toolkit("export", adapter, output_dir=merged).refused("not an empty folder")

    model = tiny.load(merged)
    assert len(transformers.AutoTokenizer.from_pretrained(merged)) == model.config.vocab_size == tiny.VOCABULARY + 2
    assert not torch.equal(*model.get_input_embeddings().weight[-2:])
    base = tiny.load(values["model_name_or_path"])
    base.resize_token_embeddings(tiny.VOCABULARY + 2)
    tokens = torch.tensor([[5, tiny.VOCABULARY, 7]])
    logits = (
        each(input_ids=tokens, labels=tokens).logits for each in (model, peft.PeftModel.from_pretrained(base, adapter))
    )
    assert torch.allclose(*logits, atol=1e-4)

    for folder, layout in ((adapter, {"ranks": 2, "strategy": "zero3"}), (merged, {})):
        options = {"model_name_or_path": folder, "validation_file": values["train_file"], **layout}
        again = toolkit("evaluate", "--json", "--prediction_loss_only", **options).succeeded()
        assert json.loads(again.out) == pytest.approx(scores, rel=1e-5)


def test_a_stage_never_reads_the_other_blocks(model_folder):
    folder = model_folder("llama", num_hidden_layers=4)
    settings = Settings(model_name_or_path=str(folder))
    absent = ["model.layers.0", "model.layers.3"]
    model = build_model(open_model(settings), settings, engine_keeps_masters=True, absent_blocks=absent)
    assert type(model) is transformers.LlamaForCausalLM
    for name, weight in tiny.load(folder).named_parameters():
        loaded = model.get_parameter(name)
        assert loaded.is_meta if name.startswith(tuple(absent)) else torch.equal(loaded, weight)


def test_generation_with_fp32_embeddings_on_a_bf16_base_and_a_long_prompt(job):
    values, _ = job()
    write_lines(values["train_file"], [{"prompt": "a" * 100, "completion": "<new>"}])
    values |= {"add_tokens": "<new>", "lora_rank": 2, "bf16": True, "test_file": values["train_file"]}
    out = toolkit("train", do_predict=True, generation_max_length=64, **values).succeeded().out
    assert "Of 1 long prompt" in out and "64 tokens" in out
    assert len(read_lines(values["output_dir"] / "predictions.jsonl")) == 1


def test_a_bare_config_trains_on_tokenised_rows(job, tmp_path):
    values, _ = job("gpt2")
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare" / "config.json").write_text((values.pop("model_name_or_path") / "config.json").read_text())
    toolkit("train", config_name=tmp_path / "bare" / "config.json", **values).succeeded()
    losses = [line["loss"] for line in read_lines(values["output_dir"] / "metrics.jsonl")]
    assert losses[3] < losses[0]
    write_lines(values["train_file"], [{"text": "words"}])
    toolkit("train", config_name=tmp_path / "bare", **values | {"output_dir": tmp_path / "b"}).refused(
        "--tokenizer_name"
    )
