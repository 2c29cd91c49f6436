"""`Model` with a model's name trains what `ds-toolkit train` does."""

import re

import pytest
import torch
from safetensors.torch import load_file

from ds_toolkit import Model, UserError
from tests.support import encoders, reference
from tests.support.ranks import exhaustive, on_ranks, read_json, read_lines, toolkit, write_lines

pytestmark = pytest.mark.slow
RECIPE = {name: reference.RECIPE[name] for name in ("weight_decay", "adam_beta2", "warmup_steps", "max_grad_norm")}


def fit(name, file, folder, options):
    with Model(name, lr_scheduler_type="linear", **RECIPE, **options) as model:
        model.fit(read_lines(file), epochs=2, batch_size=11, learning_rate=3e-3, shuffle=False)
        model.save(folder)


@pytest.mark.parametrize(
    ("kind", "ranks", "options"),
    [
        ("llama", 1, {"lora_rank": 4, "load_in_4bit": True}),
        ("bert", 1, {}),
        exhaustive("llama", 2, {"lora_rank": 4, "load_in_4bit": True, "strategy": "zero3"}),
        exhaustive("llama", 1, {"lora_rank": 4, "load_in_4bit": True, "bf16": True}),
        exhaustive("t5", 2, {"add_tokens": ["<new>"]}),
    ],
)
def test_equals_the_command(kind, ranks, options, job, model_folder, tmp_path):
    values = job("llama" if kind == "bert" else kind)[0] | {"model_name_or_path": model_folder(kind)}
    if kind == "bert":
        write_lines(values["train_file"], encoders.text_rows("text", label=["maybe", "no", "yes"]))
    toolkit("train", ranks=ranks, **values | options | {"per_device_train_batch_size": None}).succeeded()
    saved, command = tmp_path / "my model", values["output_dir"]
    out = on_ranks(fit, [values["model_name_or_path"], values["train_file"], saved, options], ranks).succeeded().out
    assert ("auto chose" in out) == ("strategy" not in options)

    name = "adapter_model.safetensors" if "lora_rank" in options else "model.safetensors"
    found, expected = (load_file(folder / name) for folder in (saved, command))
    assert found.keys() == expected.keys()
    flat = [torch.cat([tensors[key].flatten() for key in expected]) for tensors in (found, expected)]
    assert reference.distance(*flat) < (1e-2 if "bf16" in options else reference.TOLERANCE)
    if "load_in_4bit" in options:
        assert read_json(saved / "quantization_config.json") == read_json(command / "quantization_config.json")
    card = (saved / "README.md").read_text()
    assert "# `my_model`" in card and "step 6" in card and str(tmp_path.parent) not in card and "loss.png" not in card


@pytest.mark.exhaustive
@pytest.mark.alone
def test_auto_shards_a_model_that_does_not_fit_otherwise(job, tmp_path):
    values, _ = job(hidden_size=256, intermediate_size=2048)
    fit(values["model_name_or_path"], values["train_file"], tmp_path / "saved", {"memory_limit": "50MB", "devices": 2})
    assert re.search("Trained under (zero|pipeline)", (tmp_path / "saved" / "README.md").read_text())


@pytest.mark.parametrize("flag", [{"freeze_embeddings": True}, {"add_tokens": ["<x>"]}, {"lora_rank": 2}], ids=str)
def test_a_flag_that_an_embedding_model_would_ignore_is_refused(flag, model_folder):
    with pytest.raises(UserError, match=f"cannot apply `{min(flag)}`"):
        Model(model_folder("bert"), **flag).fit([{"anchor": "a", "positive": "b"}] * 2)


def test_mistakes_are_named(model_folder, tmp_path):
    with pytest.raises(UserError, match="Call one before `save`"):
        Model(model_folder("llama")).save(tmp_path)
    with pytest.raises(UserError, match="takes no `loss`"):
        Model(model_folder("llama"), loss=torch.nn.MSELoss())
