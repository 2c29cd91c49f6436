"""A step as a prefix tree against its rows one at a time, and the checks that decide whether a model can share."""

from functools import cache

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_toolkit.checks.startup import check_lengths, check_training, has_noise
from ds_toolkit.config.groups import ModelSettings
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.sources.readers import listed_source
from ds_toolkit.models.heads import Head
from ds_toolkit.models.load.lora import add_lora
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.choose import choose_task
from tests.support import reference, tiny
from tests.support.tasks import assert_exact, fast_paths, loss_of, run_checks, step_of, verified

SHARING = ["llama", "gpt2", "mistral", "qwen3", "mixtral", "gpt_neox", "gemma3n_text"]


@cache
def checked(kind):
    model = tiny.model(kind)
    return verified(model)[0], model


@pytest.mark.parametrize("kind", SHARING)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_tree_has_the_loss_gradient_and_accuracy_of_its_rows(kind, smoothing):
    model, rows = tiny.model(kind), tiny.tree_rows()[:11]
    passes, _ = verified(model, label_smoothing_factor=smoothing)
    step = assert_exact(passes, model, rows, smoothing)
    # The 12 of the system prompt; 3 + 2 + 19, 14 + 5 + 7 + 1 and 1 below it; and the two rows of 9 and 34 apart.
    assert (step["tokens"], step["computed_tokens"]) == (277, 107)
    (batch,) = step["micro_batches"]
    assert batch["inputs"]["input_ids"].shape == (1, 107) and batch["counts"].sum() == step["items"]


def test_a_shared_token_counts_towards_the_accuracy_of_each_row():
    passes, model = checked("llama")
    prompt = torch.arange(10, 22)[None]
    learnt = model.generate(prompt, max_new_tokens=4, do_sample=False, pad_token_id=0)[0].tolist()
    rows = [{"input_ids": [*learnt, last], "labels": [-100] * 12 + [*learnt[12:], last]} for last in (5, 6, 7)]
    step = step_of(passes, rows)
    hits = loss_of(passes, step["micro_batches"][0], training=False).metrics["mean_token_accuracy"]
    assert hits / step["items"] == pytest.approx(reference.token_accuracy(model, rows)) and hits >= 12


@st.composite
def forests(draw):
    """Rows that each begin with some of an earlier one."""
    rows = [[]]
    for _ in range(draw(st.integers(1, 8))):
        start = draw(st.sampled_from(rows))[: draw(st.sampled_from([0, 7, 8, 15, 99]))]
        rows.append([*start, *draw(st.lists(st.integers(3, 5), min_size=10 * (len(start) < 2), max_size=14))])
    starts = [draw(st.integers(1, len(row) - 1)) for row in rows[1:]]
    return [{"input_ids": row, "labels": [-100] * at + row[at:]} for row, at in zip(rows[1:], starts, strict=True)]


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(rows=forests(), kind=st.sampled_from(["llama", "mistral"]), batch=st.sampled_from([1, 2, 8]))
def test_any_tree_equals_its_rows(rows, kind, batch):
    budget = batch * max(len(row["input_ids"]) for row in rows)
    step = assert_exact(*checked(kind), rows, budget=budget)
    lengths = [each["inputs"]["input_ids"].numel() for each in step["micro_batches"]]
    assert max(lengths) <= budget and sum(lengths) == step["computed_tokens"] == step["tokens"] - step["shared_tokens"]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mamba", {}),
        ("bloom", {}),
        ("falcon", {"alibi": True}),
        ("llama", {"attn_implementation": "eager"}),
    ],
)
def test_a_model_that_cannot_share_trains_without(kind, changes):
    model = tiny.model(kind, **changes)
    passes, notices = verified(model, share_prefixes=True)
    assert fast_paths(passes)["shared_prefixes"] and "No prefixes are shared" in notices[-1]
    assert not assert_exact(passes, model, tiny.tree_rows()[:11])["shared_tokens"]


def test_a_layer_that_restarts_with_the_positions_packs_and_does_not_share():
    def look_back(_block, arguments, options):
        before = torch.nn.functional.pad(arguments[0], (0, 0, 1, -1))
        return (arguments[0] + before * (options["position_ids"] > 0)[..., None],), options

    model = tiny.model("llama")
    model.model.layers[1].register_forward_pre_hook(look_back, with_kwargs=True)
    passes, _ = verified(model)
    assert passes.model.paths.packs and "own result" in fast_paths(passes)["shared_prefixes"]
    assert_exact(passes, model, tiny.tree_rows()[:11])


def test_a_model_that_scales_by_the_place_in_its_input_is_packed_only_short_of_that():
    model = tiny.model("llama4_text")
    passes, _ = verified(model)
    assert_exact(passes, model, [{"input_ids": [5, 6, 7, n], "labels": [5, 6, 7, n]} for n in range(9, 12)])
    assert passes.model.paths.packs
    assert_exact(passes, model, tiny.token_rows("llama", 9))
    assert "its place" in fast_paths(passes)["packed_rows"]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_row_that_switches_the_frequencies_is_computed_alone(attention):
    model = tiny.model("phi3", attn_implementation=attention)
    passes, _ = verified(model)
    step = assert_exact(passes, model, tiny.tree_rows()[:11])
    assert passes.model.paths.isolation_length == 24 and len(step["micro_batches"]) == 7 + 1
    assert bool(step["shared_tokens"]) == (attention == "sdpa")


def test_a_classifier_is_checked_at_its_lengths_too():
    source = ModelSource("tiny", None, tiny.model("phi3").config, tiny.tokenizer(), Head.CAUSAL_LM)
    labelled = listed_source("rows", [{"text": "a", "label": "yes"}, {"text": "b", "label": "no"}])
    task = choose_task(source, Settings.of({"task": "classification"}), labelled)
    passes = run_checks(task, transformers.AutoModelForSequenceClassification.from_config(task.source.config))
    with torch.no_grad():
        assert check_lengths(passes, 60, 60).isolation_length == 24


@pytest.mark.parametrize(
    ("kind", "changes", "is_noisy"),
    [
        ("llama", {}, False),
        ("opt", {}, False),
        ("llama", {"attention_dropout": 0.1}, True),
        ("gpt2", {"embd_pdrop": 0.1}, True),
        ("mixtral", {"router_jitter_noise": 0.1}, True),
    ],
)
def test_noise_is_found_by_running_the_model(kind, changes, is_noisy):
    with torch.no_grad():
        assert has_noise(verified(tiny.model(kind, **changes))[0]) == is_noisy
        paths = check_training(verified(tiny.model(kind, **changes), share_prefixes=True)[0], None)
    # The user has accepted noise on shared prefixes, but a cached prefix would get two draws of it.
    assert paths.shares(training=True) and paths.is_on("prefix_cache") != is_noisy


@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_noise_is_looked_for_in_a_deterministic_task_that_is_not_causal(rate, monkeypatch):
    runner, _ = verified(tiny.model("t5", dropout_rate=rate))
    with torch.no_grad():
        assert not has_noise(runner)
        monkeypatch.setattr(type(runner.task), "is_deterministic", True)
        assert has_noise(runner) == bool(rate)


def test_a_new_adapters_dropout_is_noise_although_it_changes_nothing_yet():
    model = add_lora(tiny.model("llama"), ModelSettings(lora_rank=2, lora_dropout=0.1), Head.CAUSAL_LM, in_fp32=True)
    assert has_noise(verified(model)[0])
