"""Outputs stand beside the rows that they were made from, and say why they ended."""

import json
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import AutoTokenizer

from ds_toolkit import Model, UserError, generate
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.data.sources.kept_records import with_copied_records
from ds_toolkit.data.sources.readers import file_source
from ds_toolkit.distributed.world import World
from ds_toolkit.report.records import write_predictions
from ds_toolkit.setup.job import build_job
from ds_toolkit.utils import hardware
from tests.support import tiny
from tests.support.ranks import read_json, read_lines, write_lines
from tests.support.resuming import before_batch, interrupted_in_batch

ROWS = [{"id": at, "prompt": text} for at, text in enumerate(["a", "the cat sat", "b c", "hello"])]
ADDED = [{"id": 9, "prompt": "new"}, *ROWS]
quietly = partial(generate, verbose=False, max_new_tokens=4, batch_size=1)


def test_outputs_stand_beside_the_rows_as_they_were_read(model_folder, tmp_path):
    file = write_lines(tmp_path / "in.jsonl", ROWS)
    with before_batch(1, lambda: write_lines(file, ADDED)):
        rows = quietly(model_folder("llama"), input_file=file)
    assert rows == quietly(model_folder("llama"), ROWS)


def test_predictions_stand_beside_the_rows_as_they_were_read(model_folder, tmp_path):
    """The test rows are a folder of two files, of which one is edited and one removed."""
    (folder := tmp_path / "rows").mkdir()
    files = [write_lines(folder / name, rows) for name, rows in (("a.jsonl", ROWS[:3]), ("b.jsonl", ROWS[3:]))]
    flags = {"model_name_or_path": str(model_folder("llama")), "test_file": str(folder)}
    job = build_job(
        Settings.of(flags | {"do_train": False, "do_predict": True}), PRESETS["single"], World(hardware.CPU)
    )
    write_lines(files[0], ADDED)
    files[1].unlink()
    write_predictions(tmp_path / "predictions.jsonl", job.test, [{"prediction": row["id"]} for row in ROWS])
    assert read_lines(tmp_path / "predictions.jsonl") == [row | {"prediction": row["id"]} for row in ROWS]


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path):
    source = file_source(str(file := write_lines(tmp_path / "in.jsonl", ROWS)), "--input_file")

    def scan():
        yield from source.scan()
        write_lines(file, ADDED)

    with pytest.raises(UserError, match="changed while it was being read"):
        with_copied_records(replace(source, scan=scan), World(hardware.CPU))


def test_a_job_goes_on_with_its_own_settings_and_rows(model_folder, tmp_path):
    folder = shutil.copytree(model_folder("llama"), tmp_path / "model")
    file = write_lines(tmp_path / "in.jsonl", ROWS)
    run = partial(quietly, folder, input_file=file, output_file=tmp_path / "out.jsonl", allow_changes=True)
    with interrupted_in_batch(2):
        run(source_prefix="Q: ")
    with pytest.raises(UserError, match="differs in source_prefix"):
        run(source_prefix="A: ")
    write_lines(file, ROWS[::-1])
    with pytest.raises(UserError, match=f"differs in the rows of {file}"):
        run()
    write_lines(file, ROWS)
    stored = (config := folder / "generation_config.json").read_text()
    config.write_text(json.dumps(json.loads(stored) | {"repetition_penalty": 2.0}))
    with pytest.raises(UserError, match="differs in the model"):
        run()
    config.write_text(stored)
    assert run() == quietly(folder, ROWS, source_prefix="Q: ") != quietly(folder, ROWS)


def test_the_same_rows_in_other_tokens_go_on_only_by_leave(model_folder, tmp_path):
    run = partial(quietly, model_folder("llama"), ROWS, apply_chat_template=True, max_new_tokens=12)
    templates = [tiny.TEMPLATE, "{{ messages[0].content }}"]
    before, after = (run(chat_template=template) for template in templates)
    with interrupted_in_batch(2):
        run(chat_template=templates[0], output_file=tmp_path / "out.jsonl")
    with pytest.raises(UserError, match=r"has the same rows.*add --allow_changes"):
        run(chat_template=templates[1], output_file=tmp_path / "out.jsonl")
    mixed = run(chat_template=templates[1], output_file=tmp_path / "out.jsonl", allow_changes=True)
    # The longest prompt came first.
    assert mixed == [after[0], before[1], *after[2:]]
    assert mixed != after


def with_ends(source, folder):
    """A copy of a model in which a fifth of all tokens end a text."""
    config = shutil.copytree(source, folder) / "generation_config.json"
    config.write_text(json.dumps(read_json(config) | {"eos_token_id": [tiny.END, *range(4, 259, 5)]}))
    return folder


@pytest.mark.parametrize("beams", [1, 2])
def test_each_output_says_why_it_ended(beams, model_folder, tmp_path, capsys):
    folder, prompts = with_ends(model_folder("llama"), tmp_path / "model"), list("abcdefghijkl")
    model, tokenizer = tiny.load(folder), AutoTokenizer.from_pretrained(folder)
    lasts = [
        model.generate(torch.tensor([tokenizer.encode(prompt)]), max_new_tokens=4, num_beams=beams)[0, -1]
        for prompt in prompts
    ]
    reasons = ["stop" if last in model.generation_config.eos_token_id else "length" for last in lasts]
    assert 1 < reasons.count("length") < len(prompts)
    rows = generate(folder, prompts, max_new_tokens=4, num_beams=beams)
    assert [row["finish_reason"] for row in rows] == reasons
    assert f"{reasons.count('length')} outputs cut off at --max_new_tokens" in capsys.readouterr().out

    with Model(model, generation_max_length=4, generation_num_beams=beams) as wrapped:
        assert wrapped.predict([{"prompt": each} for each in prompts]) == [row["output"].strip() for row in rows]
    assert f"cut off {reasons.count('length')} of 12 predictions" in capsys.readouterr().out


def test_a_forced_end_is_a_cut_and_a_stop_string_in_the_last_place_is_none(model_folder):
    (row,) = quietly(model_folder("bart", forced_eos_token_id=tiny.END), "a", min_new_tokens=3)
    assert row["finish_reason"] == "length"
    run = partial(quietly, model_folder("llama"), list("abcdefghijkl"), max_new_tokens=1)
    letter = next(row["output"] for row in run() if row["output"].isascii() and row["output"].isalnum())
    assert all((row["finish_reason"] == "stop") == (row["output"] == letter) for row in run(stop_strings=[letter]))


def test_a_rows_own_finish_reason_is_kept(model_folder):
    (row,) = quietly(model_folder("llama"), [{"prompt": "a", "finish_reason": "theirs"}])
    assert (row["original_finish_reason"], row["finish_reason"]) == ("theirs", "length")


@pytest.mark.parametrize(("kind", "length", "flags"), [("gpt2", 120, {}), ("phi3", 20, {"max_new_tokens": 12})])
def test_a_long_prompt_changes_no_other_output(kind, length, flags, model_folder):
    """It fills GPT-2's positions, and passes the 24 tokens after which this Phi-3 has other frequencies."""
    run = partial(generate, model_folder(kind), ["x" * length, *"abcd"], verbose=False, **flags)
    assert run(batch_size=8) == run(batch_size=1)
