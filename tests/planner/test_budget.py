"""An unset micro-batch is a budget of tokens that the planner fits, and one long row changes it for no other row."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from ds_toolkit.batching.padded_batches import padded_batches
from ds_toolkit.config import defaults
from ds_toolkit.config.settings import Settings
from ds_toolkit.distributed.world import World
from ds_toolkit.generation import sampling
from ds_toolkit.generation.request import read_request
from ds_toolkit.setup.job import build_job
from ds_toolkit.train import verification
from ds_toolkit.train.evaluation.evaluator import Evaluator, ForwardBatches
from ds_toolkit.train.job import usual_sizes
from ds_toolkit.train.recovery.worst_case import StepsAhead
from ds_toolkit.utils import notices
from ds_toolkit.utils.out_of_memory import BatchSplitter
from tests.support import reference, tiny
from tests.support.plans import best
from tests.support.ranks import exhaustive, read_json, toolkit, write_lines
from tests.support.tasks import task_for

POSITIONS = 32_768


def token_rows(*lengths):
    """Rows that share no prefix, of which the last two tokens are learnt."""
    rows = [[3 + (7 * number + at) % 250 for at in range(length)] for number, length in enumerate(lengths)]
    return [{"input_ids": row, "labels": [-100] * (len(row) - 2) + row[-2:]} for row in rows]


@pytest.fixture
def flags_for(model_folder, tmp_path):
    def make(*lengths, positions=POSITIONS):
        return {
            "model_name_or_path": str(model_folder("llama", max_position_embeddings=positions)),
            "train_file": str(write_lines(tmp_path / f"{max(lengths)}.jsonl", token_rows(*lengths))),
            "train_sampling_strategy": "sequential",
            "max_length": positions,
        }

    return make


def job_of(**values):
    with notices.held():
        settings, strategy, _ = defaults.choose_strategy(defaults.complete(Settings.of(values), trains=True), 1)
        return build_job(settings, strategy, World(torch.device("cpu")))


@pytest.fixture
def uneven_job(flags_for):
    """A job without a plan. Its row 200 has 30,000 tokens, and the others 40."""

    def make(**changes):
        values = flags_for(*[40] * 200, 30_000, *[40] * 7)
        return job_of(**values | {"validation_file": values["train_file"]} | changes)

    return make


@pytest.mark.parametrize(
    "layout",
    [
        {"deepspeed": {"zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000}}},
        {"strategy": "pipeline"},
        *(exhaustive({"strategy": name}) for name in ("auto", "single", "ddp", "zero3", "zero3-offload", "mp", "tp")),
    ],
    ids=lambda layout: layout.get("strategy", "file"),
)
def test_the_budget_is_lowered_until_the_run_fits(layout, flags_for, plan, tmp_path):
    if "deepspeed" in layout:
        (tmp_path / "ds.json").write_text(json.dumps(layout["deepspeed"]))
        layout = {"deepspeed": tmp_path / "ds.json"}
    values = flags_for(*[200] * 256, positions=2048) | layout | {"gpus": "2xA10", "global_batch_size": 256}
    values |= {"max_steps": 1, "max_length": None, "activation_checkpointing": False}
    roomy = best(plan("--json", **values))
    values["memory_limit"] = f"{0.2 * roomy['needed_bytes'] / 2**20}MB"
    tight = best(plan("--json", **values))
    assert tight["fits"] and 200 <= tight["micro_batch_tokens"] < roomy["micro_batch_tokens"] / 2
    assert "--per_device_train_batch_size" not in tight["command"] and "--global_batch_size 256" in tight["command"]
    if layout.get("strategy") != "auto":
        assert not best(plan("--json", micro_batch_tokens=2 * tight["micro_batch_tokens"], **values))["fits"]


def test_a_late_long_row_is_in_the_plan_and_not_in_the_budget(flags_for, plan):
    def planned(*lengths, **values):
        values |= {"strategy": "single", "gpus": "A10"}
        return json.loads(plan("--json", **flags_for(*lengths) | values).succeeded().out)

    # The long row comes in step 26.
    short, long = (planned(*[40] * 200, length, *[40] * 7) for length in (40, 30_000))
    assert short["global_batch_size"] == long["global_batch_size"] == 8
    assert short["candidates"][0]["micro_batch_tokens"] == long["candidates"][0]["micro_batch_tokens"]
    (alone,) = planned(30_000, 30_000, global_batch_size=1)["candidates"]
    (capped,) = planned(*[40] * 200, 30_000, *[40] * 7, micro_batch_tokens=1000)["candidates"]
    assert capped["needed_bytes"] == pytest.approx(alone["needed_bytes"], rel=1e-3)
    assert alone["needed_bytes"] > 20 * short["candidates"][0]["needed_bytes"]


def test_a_given_batch_still_counts_longest_rows(uneven_job, tmp_path):
    (tmp_path / "ds.json").write_text(
        json.dumps({"zero_optimization": {"stage": 2}, "train_micro_batch_size_per_gpu": 8})
    )
    for given in ({"per_device_train_batch_size": 8}, {"deepspeed": str(tmp_path / "ds.json")}):
        job = uneven_job(**given)
        assert job.token_budget(job.train) == 8 * POSITIONS
        job = replace(job, settings=replace(job.settings, max_length=None))
        assert (job.token_budget(job.train), job.rows_above_budget(job.train)) == (8 * 30_000, 0)
    job = uneven_job(per_device_eval_batch_size=8)
    assert (job.evaluation_budget(job.validation), job.prompt_budget) == (8 * 30_000, None)


def test_the_trial_and_the_checks_know_that_a_long_row_runs_alone(uneven_job):
    job, seen = uneven_job(), []
    assert (job.token_budget(job.train), job.rows_above_budget(job.train)) == (8 * 2048, 1)
    model = tiny.load(job.settings.model_name_or_path).eval()
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numel()))
    with torch.no_grad():
        verification.verify_task(job, model)
        verification.verify_lengths(job, [job.train])
    assert max(seen) == 8 * 40
    (step,) = StepsAhead(job, job.step_count()).worst(job.layout(job.token_budget(job.train)))
    assert step.tolist() == [*range(200, 208)]
    # The reference's pass, and an evaluation's.
    for rows, training in ((job.train, True), (job.validation, False)):
        batches = ForwardBatches(job, rows, training).of(step)
        assert [each["inputs"]["input_ids"].numel() for each in batches] == [30_000, 7 * 40]


def test_the_trial_takes_the_step_that_just_fills_a_micro_batch(flags_for):
    """The second step has fewer tokens than the first, but all in one micro-batch."""
    job = job_of(**flags_for(60, 60, 48, 48, *[10] * 8), global_batch_size=2, micro_batch_tokens=100)
    steps = StepsAhead(job, 6).worst(replace(job.layout(100), packed=True))
    assert [step.tolist() for step in steps] == [[2, 3], [0, 1]]


def test_one_long_prompt_pads_no_other(uneven_job):
    def batch_sizes(job):
        sizes = []

        def predict(_model, rows, *_, **__):
            sizes.append(len(rows))
            return [len(row["input_ids"]) for row in rows]

        job.task.predictor.predict = predict
        found = Evaluator(job, lambda positions, _: positions, BatchSplitter(False)).predictions(job.validation)
        assert found == [*[40] * 200, 30_000, *[40] * 7]
        return sizes

    assert batch_sizes(uneven_job()) == [1, *[8] * 25, 7]
    assert batch_sizes(uneven_job(per_device_eval_batch_size=8)) == [8] * 26


@pytest.mark.parametrize(
    ("lengths", "ranks", "expected"),
    [
        ([5000] * 4, 1, [3, 1]),
        ([3000, 20, 20], 1, [1, 2]),
        ([900, 20, 20], 1, [3]),
        ([30_000, *[20] * 20], 2, [2, 16, 3]),
    ],
)
def test_padded_batches_keep_to_the_budget_and_pad_little(lengths, ranks, expected):
    assert [len(lengths[span]) for span in padded_batches(lengths, 8, 16_384, ranks)] == expected


def test_generate_keeps_a_long_prompt_apart_unless_the_batch_is_given():
    request, settings = read_request({"model_name_or_path": "model"})
    assert "per_device_eval_batch_size" not in settings.given
    assert "per_device_eval_batch_size" in read_request({"model_name_or_path": "model", "batch_size": 16})[1].given
    config = SimpleNamespace(num_beams=1, do_sample=True)
    vars(config).update(no_repeat_ngram_size=0, encoder_no_repeat_ngram_size=0, min_length=0)
    task, config.max_new_tokens = task_for(tiny.model("bloom")), 8
    samples = [sampling.Sample(row, draw) for row in range(3) for draw in range(2)]
    for budget, expected in ((16 * 2048, [1, 1, 4]), (None, [6])):
        assert [*map(len, sampling.batches(samples, [20, 30_000, 20], task, config, request, budget))] == expected


def test_without_data_rows_have_the_usual_lengths_whatever_the_model_allows():
    decoder, seq2seq = task_for(tiny.model("llama")), task_for(tiny.model("t5"))
    decoder.encoder.max_length = seq2seq.encoder.max_length = seq2seq.encoder.max_target_length = 131_072
    assert (usual_sizes(decoder), usual_sizes(seq2seq)) == ((2048, 0), (2048, 256))
    assert usual_sizes(task_for(tiny.model("t5"), max_length=64, max_target_length=300)) == (64, 300)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["zero2", exhaustive("zero3"), exhaustive("tp")])
@pytest.mark.alone
def test_a_run_with_one_long_row_fits_and_trains_the_same_model(strategy, job, plan):
    values, _ = job("llama", max_position_embeddings=2048)
    rows = token_rows(*[200] * 13, 500, *[200] * 9)
    write_lines(values["train_file"], rows)
    values["strategy"] = strategy
    one_row = best(plan("--json", use_cpu=True, devices=2, **values))
    values |= {"per_device_train_batch_size": None, "memory_limit": f"{1.15 * one_row['needed_bytes'] / 2**20}MB"}
    assert not best(plan("--json", use_cpu=True, devices=2, **values | {"per_device_train_batch_size": 8}))["fits"]
    out = toolkit("train", ranks=2, plans=True, **values).succeeded().out
    record = read_json(values["output_dir"] / "run.json")
    assert 200 <= record["micro_batch_tokens"] < 1000 and record["plan"]["predicted_to_fit"]
    assert f"at most {record['micro_batch_tokens']:,} tokens a micro-batch" in out and not record["recoveries"]
    reference.assert_same_training(values["output_dir"], values["model_name_or_path"], rows)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(("strategy", "kind"), [("pipeline", "llama"), ("zero3", "t5"), ("ddp", "bloom")])
def test_rows_above_the_budget_train_the_same_model(strategy, kind, job):
    values, rows = job(kind)
    values |= {"strategy": strategy, "micro_batch_tokens": 30, "validation_file": values["train_file"]}
    out = toolkit("train", ranks=2, generation_max_length=2, **values).succeeded().out
    assert "longer rows will run alone" in " ".join(out.split())
    reference.assert_same_training(values["output_dir"], values["model_name_or_path"], rows)
