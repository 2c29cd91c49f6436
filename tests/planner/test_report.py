"""A plan's rows agree with each other, its guesses are named, and so are much faster ways."""

import json

import pytest

from ds_toolkit.bench.suite import SUITES
from ds_toolkit.config import defaults
from ds_toolkit.config.settings import Settings
from ds_toolkit.plan import job_for
from ds_toolkit.planner.choose import tune
from ds_toolkit.planner.cluster import described
from ds_toolkit.planner.predict import Planner
from ds_toolkit.report.plan import describe
from tests.support.plans import best
from tests.support.ranks import toolkit


@pytest.fixture
def answer(plan):
    return lambda **values: json.loads(plan("--json", **values).succeeded().out)


def assert_rows_agree(found):
    """A strategy is said not to fit only if the least that it needs is too much, and no room is less than is used."""
    text = describe(found)
    for each in found["candidates"]:
        needed = each["needed_bytes"] + each["allowance_bytes"]
        if each["fits"]:
            assert needed <= each["capacity_bytes"] and each["longest_row"] >= found["longest_row"][0]
            assert each["largest_batch"] >= each["per_device_train_batch_size"]
            assert each["largest_micro_batch_tokens"] >= each["used_micro_batch_tokens"]
        elif needed > each["capacity_bytes"]:
            assert each["least_bytes"] == needed and f"\n  {each['title']} needs " in text
        else:
            assert each["host_needed_bytes"] > found["hardware"]["host_bytes"]
            assert "on a node that has" in text.partition(f"\n  {each['title']} needs ")[2].splitlines()[0]
    assert "not the host" not in text


def test_the_network_is_listed_where_it_is_a_guess(answer, model_folder):
    values = {"model_name_or_path": model_folder("llama"), "gpus": "2xA10", "strategy": "zero2"}
    guess = "the network carries 25 GB/s into each node (--network)"
    guessed, known = answer(nodes=4, **values), answer(nodes=4, network="ethernet", host_memory="1TB", **values)
    assert guess in guessed["assumptions"] and f"Assumed: {guess}." in describe(guessed)
    assert "network" not in " ".join(known["assumptions"] + answer(**values)["assumptions"])
    assert "a guess" not in describe(known) and "96.0 GiB of host memory (a guess" in describe(guessed)


def test_gradients_are_sent_in_the_type_that_the_file_names(plan, model_folder, tmp_path):
    def sent(**keys):
        (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}} | keys))
        values = {"model_name_or_path": model_folder("llama"), "gpus": "2xA10", "deepspeed": tmp_path / "ds.json"}
        return best(plan("--json", **values))["sent_bytes_per_step"]

    # Each gradient goes twice, and each new weight once in bf16.
    assert sent(communication_data_type="bf16") / sent() == pytest.approx((2 * 2 + 2) / (2 * 4 + 2))


def test_a_hopeless_strategy_is_listed_with_its_least_need(model_folder):
    values = {"model_name_or_path": str(model_folder("llama")), "memory_limit": "0.05MB", "do_train": True}
    settings, strategy, _ = defaults.choose_strategy(Settings.of(values), 1)
    cluster = described("A10", 1)
    job = job_for(settings, strategy, cluster)
    found = tune(Planner(job, cluster), strategy, job.settings)
    assert found.is_hopeless and found.settings.recomputes and found.token_budget == 128


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model", "gpus", "title"), [("llama-8b", "8xV100", "pipeline 4x2"), ("llama-70b", "8xH100", "pipeline 2x4")]
)
def test_the_rows_of_a_plan_with_lora_agree(model, gpus, title, answer):
    found = answer(config_name=SUITES / "models" / f"{model}.json", gpus=gpus, lora_rank=16)
    assert_rows_agree(found)
    by_title = {each["title"]: each for each in found["candidates"]}
    assert by_title[title]["fits"] and not found["much_faster"]
    if model == "llama-70b":
        # Micro-batches of two rows would fit too, with stages so uneven as to halve the speed.
        assert (
            found["candidates"][0]["title"] == "pipeline 8x1" and by_title["pipeline 8x1"]["micro_batch_tokens"] == 2048
        )


@pytest.mark.exhaustive
def test_a_plan_that_offloads_names_much_faster_ways(answer):
    values = {"config_name": SUITES / "models" / "llama-70b.json", "gpus": "8xH100"}
    found = answer(**values)
    assert_rows_agree(found)
    ways = {each["change"].split(" --strategy")[0].partition(" with ")[0]: each for each in found["much_faster"]}
    assert found["candidates"][0]["strategy"] == "zero3-nvme"
    assert ways.keys() == {"--lora_rank 16", "a host", "32 such devices in 4 nodes, with"}
    with_lora = answer(lora_rank=16, strategy="zero3", activation_checkpointing=True, **values)["candidates"][0]
    assert ways["--lora_rank 16"]["tokens_per_second"] == with_lora["tokens_per_second"]
    assert all(each["speedup"] > 10 and each["change"] in describe(found) for each in ways.values())
    assert "1.2 TiB of host memory (a guess; give --host_memory)" in describe(found)


@pytest.mark.slow
def test_time_and_cost_follow_from_a_count_of_tokens(model_folder):
    values = {"model_name_or_path": model_folder("llama"), "gpus": "2xA100", "strategy": "ddp", "train_tokens": "1.5B"}
    (best,) = json.loads(toolkit("plan", "--json", price_per_gpu_hour="$2.5", **values).succeeded().out)["candidates"]
    assert best["seconds_to_finish"] == pytest.approx(1.5e9 / best["tokens_per_second"])
    assert best["cost"] == pytest.approx(2 * 2.5 * best["seconds_to_finish"] / 3600)
    out = toolkit("plan", price_per_gpu_hour=2.5, **values).succeeded().out
    assert f"  {best['cost']:,.2f}\n" in out and "1.5B tokens" in out
    toolkit("plan", **values | {"train_tokens": "1,5M"}).refused("Give a count")
    toolkit("plan", max_steps=5, **values).refused("Drop one")
    toolkit("plan", price_per_gpu_hour=2, **values | {"train_tokens": None}).refused("needs the run's length")
