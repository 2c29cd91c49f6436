import json
from dataclasses import replace

import pytest
from deepspeed.runtime.config import DeepSpeedConfig

from ds_toolkit.cli.main import main
from ds_toolkit.config.deepspeed.generate import Sizing, generate
from ds_toolkit.config.deepspeed.resolve import resolve
from ds_toolkit.config.defaults import choose_strategy
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.errors import UserError
from tests.support.ranks import ROOT, read_json

ZERO = [name for name, strategy in PRESETS.items() if strategy.uses_deepspeed and name != "mp"]


def choose(config, tmp_path, **values):
    path = tmp_path / "ds.json"
    path.write_text(config if isinstance(config, str) else json.dumps(config))
    return choose_strategy(Settings.of({"deepspeed": str(path), "do_train": True} | values), 2)


def test_shipped_files_are_what_config_writes(capsys):
    assert sorted(path.stem for path in (ROOT / "ds_configs").iterdir()) == sorted(ZERO)
    for name in ZERO:
        assert main(["config", "--strategy", name]) == 0
        assert capsys.readouterr().out == (ROOT / "ds_configs" / f"{name}.json").read_text(), "run `make configs`"


@pytest.mark.parametrize("name", ZERO)
@pytest.mark.parametrize("sizing", [None, Sizing(32, 100), Sizing(768, 50257, 2**34), Sizing(4096, 128256, 80 * 2**30)])
def test_deepspeed_parses_every_preset(name, sizing, tmp_path):
    settings, strategy, template = choose(generate(PRESETS[name], sizing), tmp_path)
    assert replace(strategy, group_size=1) == PRESETS[name]
    config = resolve(template, settings, strategy, sizing, swap_folder=str(tmp_path))
    assert '"auto"' not in json.dumps(config)
    assert DeepSpeedConfig(config).zero_optimization_stage == strategy.zero_stage


def test_buckets_grow_with_the_model_and_shrink_with_the_device(tmp_path):
    def bucket(width, memory):
        (tmp_path / "config.json").write_text(json.dumps({"d_model": width, "vocab_size": 1000}))
        path = tmp_path / f"{width}-{memory}.json"
        words = ["config", "--model_name_or_path", str(tmp_path), "--device_memory", memory, "--output_file", str(path)]
        assert main(words) == 0
        assert main(words) == 2, "an existing file is not overwritten"
        return read_json(path)["zero_optimization"]["reduce_bucket_size"]

    assert bucket(768, "80GB") == 12 * 768**2
    assert bucket(4096, "80GB") == 12 * 4096**2
    assert bucket(4096, "16GB") * 4 == 16 * 2**30 / 64


@pytest.mark.parametrize("asked", ["fp32", "bf16"])
def test_gradients_are_summed_in_fp32_whatever_the_file_says(asked, tmp_path):
    def resolved(more):
        config = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": asked}} | more
        settings, strategy, template = choose(config, tmp_path)
        return resolve(template, settings, strategy, None, "")

    sharded = resolved({"zero_optimization": {"stage": 3}})
    assert (sharded["data_types"], sharded["communication_data_type"]) == ({"grad_accum_dtype": "fp32"}, "fp32")
    # With that key, ZeRO-1 would become DeepSpeed's BF16_Optimizer.
    staged = resolved({"pipeline": {"stages": 2}, "communication_data_type": "bf16"})
    assert (staged["data_types"], staged["communication_data_type"]) == ({}, "bf16")


def test_the_file_wins_over_defaults(tmp_path):
    text = """{ // as people write them
      "train_batch_size": 32, "gradient_clipping": 0.5, "bfloat16": {"enabled": true},
      "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "betas": [0.8, 0.9], "eps": "auto"}},
      "zero_optimization": {"stage": 2, "cpu_offload": true, "reduce_bucket_size": 5e8}}"""
    settings, strategy, _ = choose(text, tmp_path)
    assert (strategy.name, settings.global_batch_size, settings.precision) == ("zero2-offload", 32, "bf16")
    assert settings.forwarded == {"max_grad_norm": 0.5, "learning_rate": 1e-3, "adam_beta1": 0.8, "adam_beta2": 0.9}


def test_one_message_lists_every_disagreement(tmp_path):
    config = {"train_batch_size": 32, "bf16": {"enabled": True}, "optimizer": {"type": "Adam", "params": {"lr": 0.1}}}
    with pytest.raises(UserError) as error:
        choose(config, tmp_path, global_batch_size=16, bf16=False, learning_rate=0.2)
    for phrase in (
        "is 32, but --global_batch_size is 16",
        "true, but --bf16 is false",
        "0.1, but --learning_rate is 0.2",
    ):
        assert phrase in str(error.value)


@pytest.mark.parametrize(
    ("config", "phrase"),
    [
        ('{"a": ', "not valid JSON"),
        ("", "no JSON object"),
        ([], "no JSON object"),
        ({"zero_optimization": True}, "must be an object"),
        ({"zero_optimization": {"stage": 4}}, "0, 1, 2 or 3"),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, "would ignore"),
        ({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "nvme"}}}, "would ignore"),
        ({"optimizer": {"type": "Lamb"}}, "is Lamb"),
        ({"optimizer": {"type": "Adam", "params": {"bias_correction": False}}}, "not plain AdamW"),
        ('{"fp16": {}, "fp16": {}}', "set twice"),
        ({"zero_optimisation": {"stage": 3}}, "Did you mean zero_optimization"),
        ({"offload_param": {"device": "cpu"}}, 'Move it to "zero_optimization"'),
        ({"zero_optimization": {"stage": 3, "zero_quantized_weights": True}}, "trained weights differ"),
        ({"amp": {"enabled": True}, "bf16": {"enable": True}}, '(?s)removed "amp".*Did you mean enabled'),
        ({"sequence_parallel_size": 2}, "--sequence_parallel"),
        ({"pipeline": {"stages": 2}, "zero_optimization": {"stage": 2}}, "must keep them whole"),
        ({"pipeline": {"stages": 2}, "tensor_parallel": {"autotp_size": 2}}, "tensor parallelism and stages"),
        ({"pipeline": {"stages": 3}}, "--devices 3"),
        ({"tensor_parallel": {"autotp_size": 2}, "zero_optimization": {"stage": 3}}, "stage 1 or 2"),
        ({"train_batch_size": "many"}, "whole number"),
        ({"train_batch_size": 10, "gradient_accumulation_steps": 4}, "global batch is 10"),
    ],
)
def test_refusals(config, phrase, tmp_path):
    with pytest.raises(UserError, match=phrase):
        choose(config, tmp_path)


def test_buckets_are_even_for_any_memory_size():
    assert Sizing(4096, 1000, device_memory=256 * 12345).values()["allgather_bucket_size"] == 12346
