"""The real launchers, each in fresh processes."""

import pytest

from ds_toolkit.distributed.launch import free_port
from tests.support import reference, tiny
from tests.support.ranks import ROOT, exhaustive, flags, read_json, read_lines, shell

pytestmark = pytest.mark.slow


def command(launcher):
    return {
        "deepspeed": f"deepspeed --num_gpus 2 --master_port {free_port()} train.py",
        "torchrun": f"torchrun --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {free_port()} train.py",
        "devices": "python train.py --devices 2",
    }[launcher].split()


@pytest.mark.parametrize(
    ("launcher", "strategy"), [exhaustive("deepspeed", "zero3"), exhaustive("torchrun", None), ("devices", "zero2")]
)
def test_two_ranks_train_one_model(launcher, strategy, job):
    values, rows = job()
    result = shell(*command(launcher), *flags(strategy=strategy, use_cpu=True, **values)).succeeded()
    reference.assert_same_training(values["output_dir"], values["model_name_or_path"], rows)
    record = read_json(values["output_dir"] / "run.json")
    assert (record["world_size"], record["strategy"]) == (2, strategy or "ddp")
    assert result.out.count("step 1/6") == 1
    assert launcher == "torchrun" or result.err == ""


@pytest.mark.parametrize(
    ("launcher", "mistake"), [exhaustive("deepspeed", "--max_length 999"), ("devices", "--max_lenght 9")]
)
def test_a_mistake_is_status_2_and_one_message(launcher, mistake, job):
    shell(*command(launcher), *flags(use_cpu=True, **job()[0]), *mistake.split()).refused("--max_length")


@pytest.mark.exhaustive
def test_the_command_on_the_front_page(tmp_path):
    """With no other flag than a cap on its length. It downloads the default model."""
    words = [
        "deepspeed",
        "--master_port",
        free_port(),
        ROOT / "train.py",
        "--deepspeed",
        ROOT / "ds_configs/zero3.json",
    ]
    result = shell(*words, "--max_steps", 3, cwd=tmp_path, timeout=800).succeeded()
    assert "Using the defaults" in result.out and "model-written" in result.out
    (folder,) = (tmp_path / "runs").iterdir()
    assert [line["step"] for line in read_lines(folder / "metrics.jsonl")] == [1, 2, 3]
    before, after = read_json(folder / "run.json")["evaluations"]
    assert after["eval_loss"] < before["eval_loss"]
    assert tiny.load(folder).config.model_type == "llama"
