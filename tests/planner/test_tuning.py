"""The planner's choice of a token budget and of a level of checkpointing, where the user has set neither."""

import pytest

from ds_toolkit.bench.rows import uneven_lengths, write_rows
from ds_toolkit.config.settings import Settings
from ds_toolkit.planner import tune
from ds_toolkit.planner.budget import SPEED_TIE
from tests.support import grpo, reference
from tests.support.plans import LLAMA, best
from tests.support.ranks import exhaustive, on_ranks, read_json, toolkit, write_lines


@pytest.fixture
def short_rows(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", uneven_lengths(1024, (256, 128)), 2048, False)
    return {"config_name": LLAMA, "train_file": rows, "global_batch_size": 1024, "strategy": "single", "max_steps": 1}


def test_the_budget_is_the_smallest_that_is_nearly_as_fast_as_the_best(short_rows, plan):
    budgets, short_rows["activation_checkpointing"] = [], False
    for hardware in ({"use_cpu": True}, {"gpus": "H100"}):
        tuned = best(plan("--json", **short_rows | hardware))
        budgets.append(tuned["micro_batch_tokens"])
        fastest, half = (
            best(plan("--json", micro_batch_tokens=budget, **short_rows | hardware))["tokens_per_second"]
            for budget in (1024 * 384, budgets[-1] // 2)
        )
        assert (1 - SPEED_TIE) * fastest <= tuned["tokens_per_second"]
        assert half < (1 - SPEED_TIE) * fastest or budgets[-1] == 256 + 128
        assert "--global_batch_size 1024" in tuned["command"]
    # Eight of the longest rows would waste a CPU's memory, and starve a GPU.
    assert budgets[0] < 8 * (256 + 128) < budgets[1] // 2


def level_of(candidate):
    return candidate["selective_checkpointing"], candidate["checkpointed_every_n_layers"]


def test_the_cheapest_level_of_checkpointing_that_fits_is_chosen(plan):
    values = {"config_name": LLAMA, "gpus": "A100-80GB", "strategy": "single", "lora_rank": 8, "max_length": 2048}
    # Large enough that the GPU, and not its host, sets the pace.
    values |= {"per_device_train_batch_size": 16, "global_batch_size": 16}
    levels, speeds = [], []
    for _ in range(5):
        chosen = best(plan("--json", **values))
        levels.append(level_of(chosen))
        speeds.append(chosen["tokens_per_second"])
        assert chosen["fits"] and ("--selective_checkpointing" in chosen["command"]) == levels[-1][0]
        values["memory_limit"] = f"{chosen['needed_bytes'] / 2**20}MB"
    assert levels == [(False, 0), (True, 0), (True, 4), (True, 2), (False, 1)]
    assert speeds == sorted(speeds, reverse=True)


def test_whole_blocks_are_recomputed_if_the_host_would_slow_selective_checkpointing(plan):
    values = {"config_name": LLAMA, "gpus": "H100", "strategy": "single", "lora_rank": 8, "max_length": 2048}
    values |= {"per_device_train_batch_size": 4, "global_batch_size": 4}
    values["memory_limit"] = f"{best(plan('--json', **values))['needed_bytes'] / 2**20}MB"
    chosen, selective = (best(plan("--json", selective_checkpointing=given, **values)) for given in (None, True))
    assert level_of(chosen) == (False, 1) and selective["fits"]
    assert chosen["tokens_per_second"] > selective["tokens_per_second"]


def test_recomputing_is_chosen_where_it_saves_more_than_a_smaller_budget(plan):
    """Each micro-batch under ZeRO-3 exchanges all gradients, so small micro-batches are slow."""
    values = {"config_name": LLAMA, "use_cpu": True, "devices": 2, "bf16": True, "max_length": 512}
    values |= {"global_batch_size": 16, "host_memory": "256GB", "strategy": "zero3"}
    chosen = best(plan("--json", **values))
    plain = best(plan("--json", selective_checkpointing=False, **values))
    fastest = best(plan("--json", selective_checkpointing=False, micro_batch_tokens=8 * 512, **values))
    assert level_of(chosen) == (True, 0) and chosen["needed_bytes"] < plain["needed_bytes"]
    assert chosen["tokens_per_second"] >= (1 - SPEED_TIE) * fastest["tokens_per_second"]
    assert level_of(best(plan("--json", **values | {"strategy": "ddp"}))) == (False, 0)


def test_a_level_that_fits_only_small_micro_batches_loses_to_a_faster_one(plan):
    """With weights on NVMe, each micro-batch reads the whole model from the disk."""
    values = {"config_name": LLAMA, "gpus": "H100", "strategy": "zero3-nvme", "memory_limit": "4GB"}
    values |= {"max_length": 2048, "global_batch_size": 64, "nvme_path": "swap"}
    chosen, recomputing = best(plan("--json", **values)), best(plan("--json", activation_checkpointing=True, **values))
    assert chosen["tokens_per_second"] >= (1 - SPEED_TIE) * recomputing["tokens_per_second"]


def test_a_level_that_the_user_has_turned_off_is_not_chosen(plan):
    values = {"config_name": LLAMA, "gpus": "A100-80GB", "strategy": "single", "lora_rank": 8, "max_length": 2048}
    values |= {"per_device_train_batch_size": 8, "global_batch_size": 8}
    values["memory_limit"] = f"{best(plan('--json', **values))['needed_bytes'] / 2**20}MB"
    assert level_of(best(plan("--json", selective_checkpointing=False, **values))) == (False, 4)
    assert not best(plan("--json", activation_checkpointing=False, **values))["fits"]


def _plan_with_a_local_reward(values):
    from ds_toolkit.bench.trial import trainer_for
    from ds_toolkit.config.parsing import NamedFunction

    def reward(completions, **_):
        return [0.0] * len(completions)

    rewards = [NamedFunction.of(reward)]
    with trainer_for(values | {"reward_funcs": rewards}, on_forecast=lambda _: None) as trainer:
        settings = trainer.job.settings
        assert settings.value("reward_funcs") == rewards and settings.value("ds3_gather_for_generation")


@pytest.mark.slow
def test_the_ranks_share_a_plan_although_its_reward_cannot_be_pickled(model_folder, tmp_path):
    values = {"model_name_or_path": str(model_folder("llama")), "strategy": "zero3", "max_completion_length": 4}
    values["train_file"] = str(write_lines(tmp_path / "prompts.jsonl", grpo.prompts()))
    on_ranks(_plan_with_a_local_reward, [values], ranks=2).succeeded()


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "words"), [(1, "checkpointing."), exhaustive(2, "of one block in 4")])
def test_a_run_takes_the_level_that_its_plan_needs(steps, words, job, plan):
    values, rows = job("llama", num_hidden_layers=4)
    values |= {"strategy": "single", "per_device_train_batch_size": 11, "use_cpu": True}
    for _ in range(steps):
        values["memory_limit"] = f"{0.97 * best(plan('--json', **values))['needed_bytes'] / 2**20}MB"
    out = toolkit("train", plans=True, **values).succeeded().out
    assert "the run uses selective checkpointing" in out and words in out
    record = read_json(values["output_dir"] / "run.json")
    assert record["fast_paths"]["selective_checkpointing"] and not record["recoveries"]
    reference.assert_same_training(values["output_dir"], values["model_name_or_path"], rows)


@pytest.mark.parametrize(
    ("flags", "is_offered"),
    [
        ({}, True),
        ({"attn_implementation": "flex_attention"}, False),
        ({"attn_implementation": "flex_attention", "torch_compile": True}, True),
        ({"use_liger_kernel": True}, False),
    ],
)
def test_selective_checkpointing_is_planned_only_where_the_run_can_use_it(flags, is_offered):
    levels = tune._levels(Settings.of(flags))
    assert levels and any("selective_checkpointing" in level for level in levels) == is_offered


LONG_RUN = {"config_name": LLAMA, "gpus": "2xH100", "strategy": "ddp", "max_length": 512, "train_tokens": "1e9"}


def test_a_long_run_on_gpus_is_compiled(plan):
    chosen, eager = (best(plan("--json", torch_compile=given, **LONG_RUN)) for given in (None, False))
    assert chosen["torch_compile"] and not eager["torch_compile"]
    assert chosen["seconds_to_finish"] < eager["seconds_to_finish"] - 60


@pytest.mark.parametrize(
    "changes",
    [
        {"train_tokens": "1e6"},
        {"gpus": "2xT4", "fp16": True},
        {"gpus": None, "use_cpu": True, "devices": 2, "bf16": True},
        {"bf16": False},
        {"tiled_mlp": True},
        {"strategy": "pipeline"},
        {"full_determinism": True},
        {"lora_dropout": 0.05, "lora_rank": 16},
        {"config_name": LLAMA.with_name("gpt2.json")},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_other_runs_are_not_compiled(changes, plan):
    assert not best(plan("--json", **LONG_RUN | changes))["torch_compile"]
