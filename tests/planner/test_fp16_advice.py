"""On GPUs without bf16, `plan`, `doctor` and a run's overview give the predicted gain of --fp16, and its risks."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers

from ds_toolkit.config.settings import Settings
from ds_toolkit.distributed.world import World
from ds_toolkit.generation.work import _halving_advice
from ds_toolkit.models.inspect.fp16_overflow import _FAMILIES, known_overflow
from ds_toolkit.planner.cluster import described
from ds_toolkit.report.fp16_advice import fp16_advice, matmul_advice
from ds_toolkit.report.plan import describe
from ds_toolkit.setup.job import note_known_overflow
from ds_toolkit.utils import notices
from tests.support.plans import LLAMA
from tests.support.ranks import read_json, toolkit

T4, A100, GPU = (7, 5), (8, 0), torch.device("cuda", 0)


@pytest.fixture
def answer(plan):
    return lambda *words, **values: json.loads(plan("--json", *words, **values).succeeded().out)


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        ("mt5", "T5"),
        ("gemma2", "Gemma 2"),
        ("gemma3_text", "Gemma 3"),
        ("glm4_moe", "GLM-4"),
        ("gemma", None),
        ("qwen3", None),
        ("speecht5", None),
        ("llava", None),
    ],
)
def test_families_that_overflow(kind, family):
    found = known_overflow(transformers.AutoConfig.for_model(kind))
    assert found == (family and f"models of the {family} family are known to overflow in fp16")


def test_a_composite_model_overflows_with_its_decoder():
    assert "Gemma 2" in known_overflow(transformers.PaliGemmaConfig(text_config={"model_type": "gemma2"}))


def test_the_table_names_real_model_types():
    assert {kind for kinds in _FAMILIES.values() for kind in kinds} <= set(transformers.CONFIG_MAPPING.keys())


@pytest.mark.slow
def test_the_gain_is_that_of_the_plan_with_the_flag(answer):
    values = {"config_name": LLAMA, "gpus": "1xT4", "strategy": "single", "max_length": 512}
    plain, halved = answer(**values), answer("--fp16", **values)
    speeds = [each["candidates"][0]["tokens_per_second"] for each in (plain, halved)]
    assert plain["precision"] == "fp32" and plain["fp16"]["speedup"] == speeds[1] / speeds[0] > 2
    assert plain["fp16"]["command"] == halved["command"] and "--fp16" not in plain["command"]
    assert f"predicted to be {speeds[1] / speeds[0]:.1f}x as fast" in describe(plain)
    assert halved["command"] in describe(plain) and halved["fp16"] is None


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_plan_names_a_known_overflow_and_spares_newer_cards(answer, model_folder):
    values = {"model_name_or_path": model_folder("gemma2"), "strategy": "single"}
    plain, halved = answer(gpus="T4", **values), answer("--fp16", gpus="T4", **values)
    assert "Gemma 2" in plain["fp16"]["known_overflow"] and plain["fp16"]["command"] not in describe(plain)
    assert "may fail, since models of the Gemma 2 family" in describe(halved)
    newer = answer(gpus="A100", **values)
    assert newer["fp16"] is None and "fp16" not in describe(newer)


def test_a_plan_refuses_bf16_as_the_run_would(plan):
    plan("--bf16", config_name=LLAMA, gpus="A100,T4").refused("A T4 has no bf16", "--fp16")


@pytest.mark.parametrize(
    ("fits", "speedup", "overflow", "ending"),
    [
        (True, 5.24, None, "With --fp16 training is predicted to be 5.2x as fast as in fp32."),
        (True, 5.24, "it overflows", "5.2x as fast as in fp32, but it overflows."),
        (True, None, None, "With --fp16 the job is predicted to fit."),
        (True, 1.02, None, "little or nothing here (1.0x the speed of fp32)."),
        (False, None, None, "predicted not to fit."),
    ],
)
def test_the_advice_in_words(fits, speedup, overflow, ending):
    assert fp16_advice({"fits": fits, "speedup": speedup, "known_overflow": overflow}).endswith(ending)


def test_the_doctors_advice_without_a_job():
    assert "6.5x as fast in fp16" in matmul_advice(6.5) and "would gain little" in matmul_advice(1.0)


def _as_if_on_a_t4():
    """The planner and the doctor see a T4, while the CPU computes."""
    from ds_toolkit.bench import machine
    from ds_toolkit.doctor import examine
    from ds_toolkit.planner import forecast

    forecast.running_cluster = lambda _job: described("T4", 1)
    examine._lacks_bf16 = lambda _world: True
    machine._matmul_flops = lambda _world, precision: {"fp32": 5e12, "fp16": 30e12}[precision]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_overview_and_the_doctor_give_the_gain(job):
    values = job()[0] | {"strategy": "single", "max_steps": 1}
    run = partial(toolkit, inject=_as_if_on_a_t4, plans=True)
    overview = run("train", **values).succeeded().out
    record = read_json(values["output_dir"] / "run.json")
    gain = record["plan"]["fp16"]
    assert record["precision"] == "fp32"
    assert gain["speedup"] == gain["tokens_per_second"] / record["plan"]["predicted_tokens_per_second"]
    assert f"fp16        {fp16_advice(gain)}" in overview
    report = json.loads(run("doctor", "--json", **values | {"output_dir": None}).succeeded().out)["fp16"]
    assert report["matmul_speedup"] == 6 and report["message"] == fp16_advice(report["job"])
    assert "6.0x as fast in fp16" in run("doctor", devices=1).succeeded().out


@pytest.mark.parametrize(("capability", "remedy"), [(T4, "drop --fp16"), (A100, "use --bf16")])
def test_a_run_in_fp16_is_warned_of_its_teachers_overflow(capability, remedy, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    teacher = SimpleNamespace(source=SimpleNamespace(config=transformers.T5Config()))
    source = SimpleNamespace(config=transformers.BartConfig())
    with notices.held() as said:
        for fp16 in (True, None):
            note_known_overflow(
                SimpleNamespace(settings=Settings(fp16=fp16), source=source, second_model=teacher), World(GPU)
            )
    assert len(said) == 1 and "T5 family" in said[0] and said[0].endswith(f"{remedy}.")


@pytest.mark.parametrize(
    ("capability", "kind", "advice"),
    [(A100, "t5", ", or --bf16"), (T4, "llama", ", or --fp16"), (T4, "t5", ", or --fp16, although models of the T5")],
)
def test_generate_offers_the_half_precision_that_the_card_has(capability, kind, advice, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    source = SimpleNamespace(config=transformers.AutoConfig.for_model(kind))
    found = _halving_advice(SimpleNamespace(world=World(GPU), settings=Settings(), source=source))
    assert found.partition(" family")[0] == advice
