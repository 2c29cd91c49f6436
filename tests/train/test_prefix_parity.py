"""Steps with shared prefixes, and with one gradient exchange, equal one plain process under every strategy."""

import json
from itertools import chain

import pytest

from tests.support import costs, reference, tiny
from tests.support.parity import check, shipped_config
from tests.support.ranks import exhaustive, read_json, read_lines, toolkit, write_lines
from tests.support.templates import REASONS

pytestmark = pytest.mark.slow


@pytest.fixture
def tree_job(job):
    def make(kind="mistral", **changes):
        values, rows = job(kind, **changes)[0], tiny.tree_rows()
        write_lines(values["train_file"], rows)
        return values | {"validation_file": values["train_file"], "per_device_train_batch_size": 2}, rows

    return make


@pytest.mark.parametrize(
    ("strategy", "kind", "options"),
    [
        ("ddp", "mistral", {"lora_rank": 4}),
        ("zero3", "mistral", {"activation_checkpointing": True}),
        ("pipeline", "mistral", {}),
        ("tp", "mistral", {}),
        ("zero3", "qwen3_next", {"activation_checkpointing": True}),
        ("pipeline", "granitemoehybrid", {"activation_checkpointing": True}),
        exhaustive("single", "mistral", {}),
        exhaustive("zero1", "mistral", {}),
        exhaustive("zero2", "mistral", {"lora_rank": 4}),
        exhaustive("zero2-offload", "mistral", {}),
        exhaustive("zero3-offload", "mistral", {"lora_rank": 4}),
        exhaustive("mp", "mistral", {}),
        exhaustive("zero3", "mistral", {"torch_compile": True}),
        exhaustive("mp", "falcon_h1", {}),
        exhaustive("tp", "lfm2", {}),
        exhaustive("tp", "gemma2", {}),
        exhaustive("ddp", "mamba2", {"selective_checkpointing": True}),
        exhaustive("zero3", "gpt_oss", {"selective_checkpointing": True}),
        exhaustive("zero3", "lfm2", {"torch_compile": True}),
    ],
)
def test_shared_prefixes(strategy, kind, options, tree_job, tmp_path):
    values, rows = tree_job(kind)
    values |= options | (
        {"deepspeed": shipped_config(strategy, tmp_path)} if "zero" in strategy else {"strategy": strategy}
    )
    assert "saved by shared prefixes" in costs.train(ranks=1 + (strategy != "single"), **values).out
    saved, first = check(values, rows), read_lines(values["output_dir"] / "metrics.jsonl")[0]
    assert first["computed_tokens"] < 0.8 * first["tokens"]
    scores = read_json(values["output_dir"] / "eval_results.json")
    assert scores["eval_loss"] == pytest.approx(reference.mean_loss(saved, rows).item(), rel=reference.TOLERANCE)
    if "torch_compile" in options:
        assert read_json(values["output_dir"] / "run.json")["training"]["graphs_compiled"].keys() == {"1"}


@pytest.mark.parametrize(
    ("kind", "strategy"),
    [
        ("phi3", "zero3"),
        exhaustive("phi3", "pipeline"),
        exhaustive("llama4_text", "zero3"),
        exhaustive("llama4_text", "ddp"),
    ],
)
def test_arithmetic_that_changes_with_the_length(kind, strategy, tree_job):
    values, rows = tree_job(kind)
    said = toolkit("train", ranks=2, strategy=strategy, **values).succeeded().out
    assert ("more than 24 tokens" if kind == "phi3" else "its place in a long pack") in said
    check(values, rows)


@pytest.mark.parametrize("noise", [{"neftune_noise_alpha": 5}, exhaustive({"lora_rank": 2, "lora_dropout": 0.1})])
def test_noise_is_shared_only_when_asked_for(noise, tree_job, tmp_path):
    values = tree_job()[0] | noise | {"strategy": "single", "max_steps": 1}
    assert "add --share_prefixes" in toolkit("train", **values).succeeded().out
    toolkit("train", **values | {"share_prefixes": True, "output_dir": tmp_path / "asked"}).succeeded()
    apart, shared = (read_lines(folder / "metrics.jsonl")[0] for folder in (values["output_dir"], tmp_path / "asked"))
    assert shared["computed_tokens"] < apart["computed_tokens"] == apart["tokens"]


def test_one_stages_noise_ends_sharing_on_all(tree_job):
    noise = {"lora_rank": 2, "lora_dropout": 0.1, "strategy": "pipeline", "max_steps": 1}
    assert "add --share_prefixes" in toolkit("train", ranks=2, **tree_job()[0] | noise).succeeded().out


@pytest.mark.exhaustive
def test_a_stage_that_cannot_take_packed_rows_tells_the_others(job):
    """Each of its blocks makes a bias of the square of the pack, which only their own stage sees."""
    values, rows = job("umt5")
    assert "not packed" in toolkit("train", ranks=2, strategy="pipeline", **values).succeeded().out
    check(values, rows)


@pytest.mark.exhaustive
@pytest.mark.alone
def test_the_saving_is_shown_beforehand(tree_job):
    values = tree_job()[0] | {"strategy": "ddp", "devices": 2, "max_steps": 16, "validation_file": None}
    shown = json.loads(toolkit("train", "--json", **values | {"dry_run": True}).succeeded().out)["train"]
    planned = json.loads(toolkit("plan", "--json", **values).succeeded().out)["candidates"][0]
    toolkit("train", plans=True, **values).succeeded()
    record = read_json(values["output_dir"] / "run.json")
    saved = record["training"]["shared_tokens"] / record["training"]["tokens"]
    assert shown["shared_token_share"] == planned["shared_token_share"] == saved > 0.3
    assert record["plan"]["predicted_peak_bytes"] == pytest.approx(record["plan"]["measured_peak_bytes"], rel=0.05)


@pytest.mark.parametrize(
    ("strategy", "kind", "options"),
    [
        ("zero2", "t5", {}),
        ("zero3", "llama", {}),
        exhaustive("zero3", "t5", {"lora_rank": 4, "activation_checkpointing": True}),
        exhaustive("zero3", "mixtral", {}),
        exhaustive("zero2-offload", "llama", {}),
        exhaustive("zero3-offload", "bart", {}),
    ],
)
def test_one_gradient_exchange_a_step(strategy, kind, options, job, tmp_path):
    values, rows = job(kind)
    values |= options | {"deepspeed": shipped_config(strategy, tmp_path), "coalesce_grad_reduction": True}
    costs.train(ranks=2, **values)
    check(values, rows)
    assert read_json(values["output_dir"] / "run.json")["fast_paths"]["coalesced_reduction"]


def reasoning_chat(number):
    """A chat of one to three exchanges, and each answer written out by hand after the prompt that it has."""
    turns, history, branches = [], "", []
    for at in range(1 + number % 3):
        question, thought, answer = f"Why {number}.{at}?", "hm" * (1 + number % 4), f"So {at}"
        turns += [{"role": "user", "content": question}]
        turns += [{"role": "assistant", "content": answer, "reasoning_content": thought}]
        history += f"<s>user:{question}<pad><s>assistant:"
        prompt, learnt = (
            tiny.tokenizer()(text).input_ids for text in (history, f"<think>{thought}</think>{answer}<pad>")
        )
        branches.append({"input_ids": prompt + learnt, "labels": [-100] * len(prompt) + learnt})
        history += f"{answer}<pad>"
    return {"messages": turns}, branches


@pytest.mark.parametrize(("strategy", "shares"), [("zero3", True), ("single", False)])
def test_a_reasoning_chat_is_one_row_with_a_branch_for_each_answer(strategy, shares, job):
    values, (chats, branches) = job()[0], zip(*map(reasoning_chat, range(23)), strict=True)
    write_lines(values["train_file"], chats)
    values |= {"chat_template": REASONS, "strategy": strategy, "share_prefixes": shares}
    values["per_device_train_batch_size"] = 8
    toolkit("train", ranks=1 + shares, **values).succeeded()
    model = tiny.load(values["model_name_or_path"])
    check(values, branches, model=model, loss=lambda step: reference.mean_loss(model, [*chain(*step)]))
    first = read_lines(values["output_dir"] / "metrics.jsonl")[0]
    assert first["tokens"] == sum(len(branch["input_ids"]) for branch in chain(*branches[:11]))
    assert (first["computed_tokens"] < 0.8 * first["tokens"]) == shares
