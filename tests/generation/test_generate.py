import json
from functools import partial

import pytest
import torch
from transformers import AutoTokenizer

from ds_toolkit import UserError, generate
from ds_toolkit.ops.decoding.sampler import SharedCacheSampler
from ds_toolkit.tasks.parts import generator
from tests.support import fault_injection, reference, tiny
from tests.support.ranks import exhaustive, read_lines, toolkit, write_lines

PROMPTS = [{"id": at, "prompt": text} for at, text in enumerate(["a", "the cat sat", "b c", "x" * 30, "hello", "a"])]
SAMPLING = {"num_samples": 3, "temperature": 1.5, "top_p": 0.9, "max_new_tokens": 6, "repetition_penalty": 1.3}
quietly = partial(generate, verbose=False)


def alone(model, folder, prompt, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(prompt, return_tensors="pt")
    output = model.eval().generate(**inputs, pad_token_id=tiny.PAD, **options)
    start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    return tokenizer.batch_decode(output[:, start:], skip_special_tokens=True)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"repetition_penalty": 1.5}),
        ("gpt2", {"no_repeat_ngram_size": 2, "num_beams": 2}),
        ("t5", {"num_beams": 3, "num_return_sequences": 2}),
    ],
)
def test_search_equals_transformers_on_each_prompt_alone(kind, options, model_folder):
    folder, options = model_folder(kind), options | {"max_new_tokens": 6}
    model = tiny.load(folder)
    wanted = [row | {"output": text} for row in PROMPTS for text in alone(model, folder, row["prompt"], **options)]
    assert quietly(folder, PROMPTS, batch_size=4, **options) == [row | {"finish_reason": "length"} for row in wanted]


def test_a_row_ends_at_a_stop_string_whatever_the_others_do(model_folder):
    run = partial(quietly, model_folder("gpt2", pad_token_id=40), PROMPTS, max_new_tokens=20, temperature=3)
    rows = run(stop_strings=list("abcdefgh"))
    assert rows == run(stop_strings=list("abcdefgh"), batch_size=1) != run()


def test_an_adapter_generates(model_folder, tmp_path):
    model = reference.with_lora(tiny.load(model_folder("llama")), 4)
    for name, parameter in model.named_parameters():
        parameter.data += 0.2 * ("lora_B" in name) * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    (row,) = quietly(tmp_path, "the cat", max_new_tokens=8)
    assert [row["output"]] == alone(model, model_folder("llama"), "the cat", max_new_tokens=8)


@pytest.mark.parametrize("beams", [1, 2])
def test_samples_depend_on_the_seed_and_not_on_the_batch(beams, model_folder):
    run = partial(quietly, model_folder("llama"), PROMPTS, num_beams=beams, **SAMPLING)
    rows = run(batch_size=7)
    assert [row["id"] for row in rows] == [row["id"] for row in PROMPTS for _ in range(3)]
    assert rows == run(batch_size=1) != run(seed=1)
    # The first and the last prompt are the same, and their streams are not.
    assert len({row["output"] for row in rows if row["prompt"] == "a"}) == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (3, {}),
        (2, {"memory_limit": "0.12MB"}),
        exhaustive(2, {"strategy": "zero3"}),
        exhaustive(4, {"pipeline_stages": 2}),
    ],
)
def test_samples_do_not_depend_on_the_devices(ranks, flags, model_folder, tmp_path):
    files = {"input_file": write_lines(tmp_path / "in.jsonl", PROMPTS), "output_file": tmp_path / "out.jsonl"}
    result = toolkit(
        "generate", ranks=ranks, model_name_or_path=model_folder("llama"), batch_size=4, **files, **SAMPLING, **flags
    )
    assert result.succeeded().err == "" and ("spread over 2" in result.out) == ("memory_limit" in flags)
    assert read_lines(files["output_file"]) == quietly(model_folder("llama"), PROMPTS, **SAMPLING)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.slow
def test_a_killed_job_goes_on(model_folder, tmp_path):
    output, values = tmp_path / "out.jsonl", SAMPLING | {"num_samples": 9, "model_name_or_path": model_folder("llama")}
    killed = toolkit(
        "generate", output_file=output, batch_size=2, inject=partial(fault_injection.die_in_batch, 3), **values
    )
    assert killed.status == -9 and not output.exists()
    (journal,) = (tmp_path / "out.jsonl.partial").glob("*.jsonl")
    journal.write_bytes(journal.read_bytes()[:-4])
    with pytest.raises(UserError, match="differs in seed"):
        quietly(output_file=output, seed=1, **values)
    counts = json.loads(toolkit("generate", "--json", ranks=2, output_file=output, **values).succeeded().out)
    assert (counts["generated"], counts["outputs"]) == (6, 9) and read_lines(output) == quietly(**values)
    with pytest.raises(UserError, match="stays untouched"):
        quietly(output_file=output, **values)


def test_unique_tops_up_within_its_bound(model_folder, capsys):
    run = partial(generate, model_folder("llama"), "a", top_k=3, max_new_tokens=2, batch_size=5)
    distinct = list(dict.fromkeys(row["output"] for row in run(num_samples=24)))
    assert [row["output"] for row in run(num_samples=4, unique=True, max_draws=6)] == distinct[:4]
    assert [row["output"] for row in run(num_samples=12, unique=True, max_draws=2)] == distinct
    assert f"dropped {24 - len(distinct)} duplicates; {12 - len(distinct)} short" in capsys.readouterr().out


def test_a_rows_own_answer_is_kept_and_not_read(model_folder):
    folder, row = model_folder("llama"), {"instruction": "say", "output": "this"}
    (text,) = alone(tiny.load(folder), folder, "say\n", max_new_tokens=4)
    assert quietly(folder, [row], max_new_tokens=4) == [
        {"instruction": "say", "original_output": "this", "output": text, "finish_reason": "length"}
    ]


@pytest.mark.parametrize(
    ("kind", "flags", "phrase"),
    [
        ("llama", {"do_sample": False, "num_samples": 2}, "Add --do_sample"),
        ("llama", {"temperature": 0}, "--do_sample false"),
        ("llama", {"top_p": 3}, "top_p"),
        ("llama", {"max_tokens": 3}, "Did you mean max_new_tokens"),
        ("llama", {"strategy": "zero2"}, "is for training"),
        ("t5", {}, "something to start from"),
        ("bert", {}, "does not generate"),
    ],
)
def test_mistakes_are_named(kind, flags, phrase, model_folder):
    with pytest.raises(UserError, match=phrase):
        quietly(model_folder(kind), **flags)


@pytest.mark.slow
def test_samples_in_training_change_nothing(job):
    values, rows = job()
    result = toolkit("train", ranks=2, strategy="zero3", sample_every=2, generation_max_length=3, **values).succeeded()
    assert [f"at step {step} " in result.out for step in range(1, 7)] == [False, True] * 3
    reference.assert_same_training(values["output_dir"], values["model_name_or_path"], rows)


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 9, "stop_strings": ["e", "a", "0"], "repetition_penalty": 1.2},
        SAMPLING | {"top_k": 20, "min_p": 0.01},
    ],
)
def test_the_sampler_gives_what_transformers_does_and_refills_its_slots(options, model_folder, monkeypatch):
    sample, calls = SharedCacheSampler.sample, []

    def recorded(sampler, groups):
        calls.append((sampler.slots, sum(len(group.seeds) for group in groups)))
        return sample(sampler, groups)

    monkeypatch.setattr(SharedCacheSampler, "sample", recorded)
    run = partial(quietly, model_folder("llama"), PROMPTS * 6, batch_size=2, **options)
    found = run()
    assert calls[-1][0] == 2 and sum(count for slots, count in calls if slots == 2) == len(found)
    assert any(count > slots for slots, count in calls)
    monkeypatch.setattr(generator, "needs_generate", lambda _: True)
    assert found == run()
