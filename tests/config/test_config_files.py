"""DeepSpeed files as other tools' users have them."""

import json

import pytest
from deepspeed.runtime import config as deepspeed_config
from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
from deepspeed.runtime.zero import offload_config
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_toolkit.config.deepspeed import keys
from ds_toolkit.config.deepspeed.normalise import normalise
from ds_toolkit.config.deepspeed.resolve import nvme_parent
from ds_toolkit.config.settings import Settings
from ds_toolkit.errors import UserError
from tests.support import reference
from tests.support.ranks import exhaustive, toolkit

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


@pytest.mark.parametrize(
    ("section", "model"),
    [
        ("zero_optimization", DeepSpeedZeroConfig),
        ("zero_optimization.offload_param", offload_config.DeepSpeedZeroOffloadParamConfig),
        ("zero_optimization.offload_optimizer", offload_config.DeepSpeedZeroOffloadOptimizerConfig),
        ("fp16", DeepSpeedFP16Config),
        ("bf16", DeepSpeedBF16Config),
    ],
)
def test_the_tables_have_deepspeeds_keys(section, model):
    theirs = {field.alias or name for name, field in model.model_fields.items()}
    handled = (*keys.RENAMED, *keys.UNSUPPORTED, *keys.NO_EFFECT)
    others = {key.removeprefix(f"{section}.") for key in handled} | {
        *keys.OFFLOAD_SWITCHES,
        "cpu_offload_use_pin_memory",
    }
    assert set(keys.KNOWN[section]) == theirs - others


def test_the_removed_features_are_deepspeeds():
    in_zero = {f"zero_optimization.{key}" for key in deepspeed_config._REMOVED_ZERO_CONFIG_KEYS}
    assert keys.REMOVED.keys() == {*deepspeed_config._REMOVED_TOP_LEVEL_CONFIG_KEYS, *in_zero}


@seeded
@given(data=st.data(), size=st.integers(1, 9), offloads=st.booleans(), is_bf16=st.booleans())
def test_every_spelling_gives_the_same_config(data, size, offloads, is_bf16):
    def any_of(*choices):
        return data.draw(st.sampled_from(choices))

    def truth(value):
        return any_of(value, str(value), json.dumps(value))

    gather = "gather_16bit_weights_on_model_save"
    zero = {"stage": 3, "stage3_max_live_parameters": size * 10**8, f"stage3_{gather}": True}
    today = {
        "bf16": {"enabled": is_bf16},
        "zero_optimization": zero | ({"offload_optimizer": {"device": "cpu"}} if offloads else {}),
    }
    zero = {
        "stage": any_of(3, 3.0, "3"),
        any_of("max_live_parameters", "stage3_max_live_parameters"): any_of(size * 10**8, size * 1e8, f"{size}e8"),
        any_of(gather, f"stage3_{gather}", "stage3_gather_fp16_weights_on_model_save"): truth(True),
    } | any_of({"cpu_offload": truth(offloads)}, {"offload_optimizer": {"device": "cpu"} if offloads else None})
    written = {any_of("bf16", "bfloat16"): {"enabled": truth(is_bf16)}, "zero_optimization": zero}
    normal, findings = normalise(
        written
        | any_of({}, {"_comment": "mine"}, {"compile": {"backend": "inductor"}}, {"amp": {"enabled": truth(False)}})
    )
    assert json.dumps(normal, sort_keys=True) == json.dumps(today, sort_keys=True) and not findings.problems
    assert bool(findings.notices) >= ("bfloat16" in written)


NAMES = sorted(
    {
        part
        for table in (*keys.KNOWN.values(), keys.RENAMED, keys.OFFLOAD_SWITCHES)
        for key in table
        for part in key.split(".")
    }
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 4) | st.floats() | st.sampled_from(["auto", "cpu", "5e8", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=3),
    max_leaves=8,
)


@seeded
@given(st.dictionaries(st.sampled_from(["zero_optimization", "bfloat16", *keys.KNOWN[""][:9]]), VALUES, max_size=3))
def test_anything_is_normalised_once_and_for_all(config):
    normal, _ = normalise(config)
    again, findings = normalise(normal)
    assert json.dumps(again) == json.dumps(normal) and not findings.problems


def test_what_a_stage_ignores_is_named():
    (notice,) = normalise({"zero_optimization": {"stage": 2, "sub_group_size": 1, "overlap_comm": True}})[1].notices
    assert notice.startswith('Stage 2 ignores "sub_group_size".')


def test_a_disk_that_is_not_there_is_not_made(tmp_path):
    config = {"zero_optimization": {"offload_param": {"device": "nvme", "nvme_path": "/no_such_disk"}}}
    with pytest.raises(UserError, match="--nvme_path"):
        nvme_parent(config, Settings())
    assert nvme_parent(config, Settings(nvme_path=str(tmp_path / "swap"))) == tmp_path / "swap"


@pytest.mark.slow
def test_check_says_what_a_run_would(tmp_path):
    def check(config):
        (tmp_path / "ds.json").write_text(json.dumps(config))
        return toolkit("config", "--json", check=tmp_path / "ds.json", environment={"CUDA_VISIBLE_DEVICES": ""})

    result = check({"zero_optimization": {"stage": 2, "cpu_offload": True}}).succeeded()
    answer = json.loads(result.out)
    assert result.err == ""
    assert answer["strategy"] == "zero2-offload" and "cpu_offload" in answer["notices"][0]
    check({"zero_optimization": {"stage": 2, "reduce_bucket_size": -5}}).refused("reduce_bucket_size")


@pytest.mark.slow
@pytest.mark.parametrize(
    "zero",
    [
        {"stage": 3, "sub_group_size": 0, "max_live_parameters": 0, "max_reuse_distance": 0},
        {"stage": 2, "round_robin_gradients": True},
        exhaustive({"stage": 2, "cpu_offload": True, "round_robin_gradients": True, "allgather_bucket_size": 5e8}),
        exhaustive({"stage": 0, "overlap_comm": False}),
    ],
)
def test_another_tools_file_trains_like_one_process(zero, job, tmp_path):
    values, rows = job()
    config = {"zero_optimization": zero | {"reduce_bucket_size": "auto"}, "fp16": {"enabled": "auto", "loss_scale": 0}}
    config["optimizer"] = {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}
    (tmp_path / "ds.json").write_text(f"// mine\n{json.dumps(config)}")
    toolkit("train", ranks=2, deepspeed=tmp_path / "ds.json", **values).succeeded()
    reference.assert_same_training(values["output_dir"], values["model_name_or_path"], rows)
