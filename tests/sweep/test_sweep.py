import json
import shlex
import sys

import pytest

from ds_toolkit.errors import UserError
from ds_toolkit.sweep.search import Search
from ds_toolkit.sweep.space import Range, Space, split_arguments
from ds_toolkit.sweep.sweep import Sweep, TrialRecord
from tests.support import reference, tiny
from tests.support.ranks import all_end, flags, read_json, shell, started, toolkit, wait_for


def test_several_values_and_ranges_are_taken_from_the_command_line():
    line = (
        "run.yaml --lora-rank 8 32 --train_file a b --learning_rate=1e-5..1e-3 --source_prefix a..b --bf16 --seed 1..3"
    )
    space, shared = split_arguments(line.split(), None)
    assert space.flags == {
        "lora_rank": ["8", "32"],
        "learning_rate": Range(1e-5, 1e-3, False),
        "seed": Range(1, 3, True),
    }
    assert " ".join(shared) == "run.yaml --train_file a b --source_prefix a..b --bf16"
    assert split_arguments(["--seed", "1", "run.yaml"], None) == (Space({}), ["--seed", "1", "run.yaml"])


@pytest.mark.parametrize(
    ("line", "phrase"),
    [("--learning_rate 1e-3..1e-5", "lower number first"), ("--validation_split 5 6", "the same in every trial")],
)
def test_a_space_that_cannot_be_searched_is_refused(line, phrase):
    with pytest.raises(UserError, match=phrase):
        split_arguments(line.split(), None)


def test_a_grid_starts_in_its_middle():
    assert [choice["x"] for choice in Space({"x": list("abcde")}).grid] == list("cbdae")


def test_a_trial_behind_the_finished_ones_is_stopped_after_its_first_evaluation():
    search, verdicts = Search(Space({"x": list("abc")}), greater_is_better=False, seed=0), []
    for word, curve in (("a", [3, 2, 1]), ("b", [4, 1.5, 0.5]), ("c", [4, 3])):
        _, is_hopeless = search.begin({"x": word})
        verdicts.append([*map(is_hopeless, curve)])
        search.end("stopped" if verdicts[-1][-1] else "finished", curve[-1])
    assert verdicts == [[False] * 3, [False] * 3, [False, True]]


def test_a_search_that_is_played_again_draws_the_same_values():
    def draws(recorded):
        search, drawn = Search(Space({"rate": Range(1e-5, 1e-2, False)}), greater_is_better=False, seed=0), []
        for number in range(7):
            drawn.append(search.begin(recorded[number] if number < len(recorded) else None)[0])
            search.end("finished", abs(float(drawn[-1]["rate"]) - 1e-3))
        return drawn

    whole = draws([])
    assert draws(whole[:3]) == whole and len({choice["rate"] for choice in whole}) == 7


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"learning_rate": [1e-3, "fast"]}, "fast"),
        ({"learning_rate": 1e-3}, "nothing to search"),
        ({"validation_split": None}, "--validation_file or --validation_split"),
        ({"seed": [1, 2]}, "would hold out other rows"),
        ({"lora_r": [1, 2]}, "write --lora_rank"),
        ({"trials": 0}, "at least 1"),
    ],
)
@pytest.mark.slow
def test_a_mistake_is_refused_before_the_first_trial(options, phrase, job):
    values = {name: value for name, value in job()[0].items() if name != "learning_rate"} | {"validation_split": 4}
    toolkit("sweep", **values | options).refused(phrase)
    assert not values["output_dir"].exists()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_killed_sweep_goes_on_and_its_best_model_equals_a_plain_run(job, tmp_path):
    values = job()[0] | {"validation_file": tmp_path / "train.jsonl", "learning_rate": [1e-6, 3e-3, 1e-2, 1e30]}
    values |= {"max_steps": 160, "save_strategy": "steps", "save_steps": 40, "logging_steps": 10}
    command, folder = [sys.executable, "-m", "ds_toolkit", "sweep", *flags(**values)], values["output_dir"]
    with started(*command) as process:
        wait_for(folder / "trial-2" / "checkpoint-40", process)
        trials = [child.pid for child in process.children()]
        process.kill()
        assert all_end(trials)
    first = (folder / "trial-1" / "run.json").stat().st_mtime_ns
    result = json.loads(shell(*command, "--json", timeout=600).succeeded().out)
    assert first == (folder / "trial-1" / "run.json").stat().st_mtime_ns
    assert "Resuming from" in (folder / "trial-2.log").read_text()
    outcomes = {trial["values"]["learning_rate"]: (trial["status"], trial["steps"]) for trial in result["trials"]}
    assert (outcomes["0.003"], outcomes["0.01"], outcomes["1e-06"]) == (
        ("finished", 160),
        ("finished", 160),
        ("stopped", 40),
    )
    assert outcomes["1e+30"][0] in ("failed", "stopped")
    assert read_json(folder / "comparison" / "comparison.json")["settings"].keys() == {"learning_rate"}

    plain = [word for word in shlex.split(result["command"])[2:] if not word.startswith("--eval_")]
    toolkit("train", *plain, output_dir=tmp_path / "plain").succeeded()
    found, expected = (reference.weights(tiny.load(path)) for path in (folder / "best", tmp_path / "plain"))
    assert reference.distance(found, expected) < reference.TOLERANCE
    values["train_file"].write_text(values["train_file"].read_text() * 2)
    shell(*command).refused("a sweep with other flags or data")


def test_the_search_for_a_rate_goes_on_beyond_its_best_end(tmp_path):
    rates = ["1", "2", "3", "4", "5", "6"]
    sweep = Sweep(tmp_path, Space({"learning_rate": rates}), [], "", "loss", False, 0, first_rates=rates[:3])
    while untried := sweep._untried():
        sweep.trials.append(TrialRecord("", untried[0], "finished", score=abs(int(untried[0]["learning_rate"]) - 4)))
    assert [trial.values["learning_rate"] for trial in sweep.trials] == ["2", "1", "3", "4", "5"]
