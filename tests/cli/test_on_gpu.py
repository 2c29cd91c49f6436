"""The commands around training, and the Python interface, on a GPU with default settings."""

import json
import sys

import pytest
from transformers import AutoTokenizer

from tests.support import reference, tiny
from tests.support.ranks import flags, read_json, read_lines, shell, write_lines

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
CHATS = [{"prompt": f"say {word}", "completion": f" {word}"} for word in ("red", "blue", "green", "grey")]


def command(name, *words, **values):
    return shell(sys.executable, "-m", "ds_toolkit", name, *words, *flags(**values), timeout=500).succeeded()


def test_a_model_learns_its_rows_and_answers_as_in_plain_transformers(model_folder, device, tmp_path):
    file, output = write_lines(tmp_path / "rows.jsonl", CHATS), tmp_path / "out"
    recipe = {"num_train_epochs": 150, "learning_rate": 1e-2, "devices": 1}
    data = {"train_file": file, "validation_file": file}
    command("train", model_name_or_path=model_folder("llama"), output_dir=output, **data, **recipe)
    assert read_json(output / "run.json")["hardware"]["device_type"] == device.type
    assert read_json(output / "eval_results.json")["eval_loss"] < 0.1

    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": row["prompt"]} for row in CHATS])
    command("generate", model_name_or_path=output, input_file=prompts, output_file=tmp_path / "answers.jsonl")
    model, tokenizer = tiny.load(output), AutoTokenizer.from_pretrained(output)
    for row, answer in zip(CHATS, read_lines(tmp_path / "answers.jsonl"), strict=True):
        inputs = tokenizer(row["prompt"], return_tensors="pt")
        plain = model.generate(**inputs, max_new_tokens=8)[0, inputs.input_ids.shape[1] :]
        assert answer["output"] == tokenizer.decode(plain, skip_special_tokens=True) == row["completion"]


def test_doctor_examines_the_machine_and_a_job(job, device):
    report = json.loads(command("doctor", "--json", devices=1, **job()[0]).out)
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    assert statuses["devices"] == statuses["driver"] == "ok"
    assert device.type == "cpu" or statuses["triton"] == "ok"
    assert report["job"]["message"]


def test_a_benchmarks_strategies_agree(device, tmp_path):
    values = {"devices": [1], "strategies": ["single", "zero3"], "repeats": 1, "steps": 2, "max_batch_size": 0}
    values |= {"eval_rows": 2, "global_batch_size": 8, "output_dir": tmp_path / "out"}
    results = json.loads(
        command("benchmark", "--json", config_name="benchmarks/suites/models/llama-tiny.json", **values).out
    )
    assert [cell["status"] for cell in results["cells"]] == ["ok", "ok"]


_FIT = """
import json, sys, ds_toolkit, transformers
folder, file, output = sys.argv[1:]
network, rows = transformers.AutoModelForCausalLM.from_pretrained(folder), [*map(json.loads, open(file))]
with ds_toolkit.Model(network, bf16=False, lr_scheduler_type="linear", **{recipe}) as model:
    model.fit(rows, epochs=2, batch_size=11, learning_rate=3e-3, shuffle=False)
    model.save(output)
"""


def test_the_python_interface_equals_one_process(job, device, tmp_path):
    values, rows = job()
    folder, names = values["model_name_or_path"], ("weight_decay", "adam_beta2", "warmup_steps", "max_grad_norm")
    script = _FIT.format(recipe={name: reference.RECIPE[name] for name in names})
    shell(sys.executable, "-c", script, folder, values["train_file"], tmp_path / "saved").succeeded()
    reference.train(expected := tiny.load(folder), rows)
    found = tiny.load(tmp_path / "saved")
    assert reference.distance(reference.weights(found), reference.weights(expected)) < reference.TOLERANCE
