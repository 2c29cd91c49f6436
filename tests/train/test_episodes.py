"""Runs with tools play the same episodes on any layout, and learn from them what one plain PyTorch process does."""

import signal
from functools import partial

import pytest

from ds_toolkit import Model
from tests.support import episodes, fault_injection, grpo, tiny, tools
from tests.support.grpo_case import Case, sharded
from tests.support.parity import strategy_flags
from tests.support.ranks import exhaustive, read_json, read_lines, toolkit, write_lines

pytestmark = pytest.mark.slow


@pytest.fixture
def case(job, calling_model):
    def make(method, flags, kind="llama"):
        run = Case(method, kind, job)
        run.folder = calling_model(kind)
        run.values |= flags | {"model_name_or_path": run.folder, "reward_weights": None}
        write_lines(run.values["train_file"], grpo.prompts(lengths=(1, 4, 9), prefix=""))
        return run

    return make


@pytest.mark.parametrize(
    ("method", "strategy", "kind"),
    [
        ("grpo", "ddp", "llama"),
        exhaustive("dapo", "zero3", "lfm2"),
        exhaustive("iterated", "zero2", "mixtral"),
        exhaustive("gspo", "single", "mistral"),
    ],
)
def test_a_run_with_functions_equals_one_process(method, strategy, kind, case, tmp_path):
    run = case(method, episodes.WITH_FUNCTIONS, kind)
    toolkit("train", **run.values, **strategy_flags(strategy, tmp_path)).succeeded()
    run.check()
    lines, logged = run.lines(), read_lines(run.output / "metrics.jsonl")
    episodes.assert_each_turn_had_its_context(lines)
    results = {message["content"] for line in lines for message in line["messages"] if message["role"] == "tool"}
    assert results & {"4", "5", "6"} and {1, 2} <= {len(line["sequences"]) for line in lines}
    assert all(line["reward"] == len(line["messages"]) - 1 for line in lines)
    assert logged[0]["tools/call_frequency"] > 0.2 and logged[0]["tools/failure_frequency"] > 0


def test_episodes_in_an_environment_are_the_same_on_any_layout_and_after_a_kill(case, tmp_path):
    """Step 3 is the first of two on one rollout, whose ratios span the rows of an episode."""
    run = case("gspo", episodes.WITH_ENVIRONMENT)
    held_out = write_lines(tmp_path / "held.jsonl", grpo.prompts(5, lengths=(2, 3), prefix=""))
    values = run.values | {"validation_file": held_out}
    toolkit("train", **values | {"output_dir": tmp_path / "alone", "per_device_eval_batch_size": 1}).succeeded()
    values |= {"save_strategy": "steps", "save_steps": 3, "resume_from_checkpoint": "latest"}
    kill = partial(fault_injection.in_step, 6, 0, signal.raise_signal, signal.SIGKILL)
    assert toolkit("train", inject=kill, **values, **sharded(tmp_path)).status
    assert run.lines()[-1]["step"] > 3
    toolkit("train", **values).succeeded()
    assert run.lines() == run.lines(tmp_path / "alone")
    assert any(each["clip_ratio/region_mean"] for each in run.check())
    episodes.assert_each_turn_had_its_context(run.lines())
    found, expected = (read_json(each / "eval_results.json") for each in (run.output, tmp_path / "alone"))
    assert found == pytest.approx(expected, rel=1e-4) and "eval_rewards/Counter/mean" in found

    toolkit("compare", run.output, output_dir=tmp_path / "comparison").succeeded()
    models = read_json(tmp_path / "comparison" / "comparison.json")["models"]
    assert [set(model["scores"]) for model in models] == [{"reward", "rewards/total", "rewards/Counter"}] * 2


def test_the_plan_covers_the_memory_of_a_run_with_tools(case):
    """The plan assumes that every episode uses all its tokens, so it may be too high, but not too low."""
    run = case("grpo", episodes.WITH_FUNCTIONS)
    del run.values["per_device_train_batch_size"]
    toolkit("train", plans=True, **run.values, strategy="single", micro_batch_tokens=256).succeeded()
    plan = read_json(run.output / "run.json")["plan"]
    assert any(len(line["sequences"]) > 1 for line in run.lines())
    assert 0.95 < plan["predicted_peak_bytes"] / plan["measured_peak_bytes"] < 1.5


class Broken(tools.Counter):
    def reset(self, Divisor, **_):  # noqa: N803 (a column keeps its case)
        assert Divisor != 3
        return super().reset(Divisor)


@pytest.mark.exhaustive
def test_a_failure_on_one_rank_stops_ranks_that_sample_in_step(case, tmp_path):
    run = case("dapo", episodes.WITH_ENVIRONMENT | {"environment_factory": f"{__file__}:Broken"})
    values = run.values | {"global_batch_size": 2, "ds3_gather_for_generation": False}
    toolkit("train", **values, **sharded(tmp_path)).refused("Broken.reset raised AssertionError")


@pytest.mark.exhaustive
def test_functions_from_python_and_greedy_episodes(calling_model):
    def up(n: int) -> str:
        """Count up.

        Args:
            n: A digit.
        """
        return str(n)

    flags = {"tools": [up], "reward_funcs": tools.turns, "max_completion_length": episodes.LENGTH, "devices": 2}
    rows = grpo.prompts(4, lengths=(2, 3), prefix="")
    with Model(tiny.load(calling_model("llama")), tokenizer=episodes.tokenizer(), verbose=False, **flags) as model:
        model.fit(rows, batch_size=2)
        assert model.evaluate(rows)["tools/call_frequency"] > 0
        assert len(model.predict(rows)) == len(rows)
