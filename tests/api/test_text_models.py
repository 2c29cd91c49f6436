"""`ds_toolkit.Model` on a Hugging Face model, with what the command line takes."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForSequenceClassification, TrainerCallback

from ds_toolkit import Model, UserError, generate
from tests.support import reference, tiny
from tests.support.ranks import ROOT, write_lines

CHATS = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in ("ab", "cd")]


class StopAt(TrainerCallback):
    """Asks on the first rank alone, as a callback that reads a file or a clock would."""

    def __init__(self, step):
        self.step, self.losses, self.rates = step, [], []

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.is_world_process_zero and state.global_step == self.step

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.losses.append(logs["loss"])
            self.rates.append(logs["learning_rate"])


@pytest.mark.parametrize(("options", "ratio"), [({}, None), ({"use_dora": True, "use_rslora": True}, 4)])
def test_lora_by_flags_equals_plain_pytorch(options, ratio, model_folder):
    folder, rows = model_folder("llama"), tiny.token_rows("llama")
    expected = reference.with_lora(tiny.load(folder), 4, **options)
    reference.train(expected, rows, ratio_of_b=ratio or 1)
    flags = {name: reference.RECIPE[name] for name in ("weight_decay", "adam_beta2", "warmup_steps", "max_grad_norm")}
    flags |= options | {"loraplus_lr_ratio": ratio}
    with Model(tiny.load(folder), lora_rank=4, lr_scheduler_type="linear", verbose=False, **flags) as model:
        model.fit(rows, epochs=2, batch_size=11, learning_rate=3e-3, shuffle=False)
    assert isinstance(model.model, peft.PeftModel)
    assert (
        reference.distance(*(reference.weights(each, "lora_") for each in (model.model, expected)))
        < reference.TOLERANCE
    )


def test_chats_with_metrics_are_saved_with_their_format(model_folder, tmp_path):
    files = [write_lines(tmp_path / f"{at}.jsonl", [row]) for at, row in enumerate(CHATS)]
    metrics = {"right": lambda found, wanted: sum(map(str.__eq__, found, wanted))}
    flags = {"system_prompt": "S", "chat_template": tiny.TEMPLATE, "generation_max_length": 4, "verbose": False}
    with Model(tiny.load(model_folder("llama")), metrics=metrics, **flags) as model:
        model.fit(files, epochs=30, learning_rate=0.02)
        scores = model.evaluate(CHATS)
        model.save(tmp_path / "saved")
    assert (scores["right"], scores["exact_match"], scores["mean_token_accuracy"]) == (2, 100, 1)
    assert generate(tmp_path / "saved", "c", verbose=False)[0]["output"] == "d"


def test_a_classifier_holds_rows_out_and_stops_early(model_folder):
    network = AutoModelForSequenceClassification.from_pretrained(model_folder("bert"), num_labels=2)
    rows, seen = [{"text": "ab"[at % 2] * (1 + at), "label": "xy"[at % 2]} for at in range(8)], []
    metrics = {"count": lambda found, wanted: seen.append({*found, *wanted}) or len(found)}
    flags = {"validation_split": 3, "early_stopping_patience": 2, "early_stopping_threshold": 9, "verbose": False}
    with Model(network, metrics=metrics, **flags) as model:
        assert model.fit(rows, epochs=9)["val_count"] == [3] * 3 and set().union(*seen) <= {"x", "y"}
        with pytest.raises(UserError, match="exclude each other"):
            model.fit(rows, validation_data=rows)


def test_a_task_from_a_file(model_folder):
    network = AutoModelForSequenceClassification.from_pretrained(model_folder("bert"), num_labels=1)
    pairs = [{"better": "aa", "worse": "b"}, {"better": "a", "worse": "bb"}]
    with Model(network, task=str(ROOT / "examples" / "ranking_task.py"), verbose=False) as model:
        model.fit(pairs, epochs=10, learning_rate=0.01)
        assert model.evaluate(pairs)["accuracy"] == 1


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ({"loraplus_lr_ratio": 4}, "does nothing without an adapter"),
        ({"expert_parallel": 2, "devices": 2, "loss": torch.nn.MSELoss()}, "expert_parallel"),
    ],
)
def test_flags_that_would_do_nothing_or_train_wrongly_are_refused(flags, phrase, model_folder):
    with pytest.raises(UserError, match=phrase):
        Model(tiny.load(model_folder("llama")), verbose=False, **flags)


@pytest.mark.slow
def test_the_rate_of_a_deepspeed_file_stands_in_for_the_tasks(model_folder, tmp_path):
    optimizer = {"type": "AdamW", "params": {"lr": 0.007}}
    (file := tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 1}, "optimizer": optimizer}))
    flags = {"deepspeed": str(file), "callbacks": [callback := StopAt(1)], "logging_steps": 1, "verbose": False}
    with Model(tiny.load(model_folder("llama")), **flags) as model:
        model.fit(tiny.token_rows("llama"), batch_size=11)
    assert callback.rates == pytest.approx([0.007])


def test_auto_says_what_it_is(model_folder, capsys):
    Model(tiny.load(model_folder("llama")), strategy="auto")
    assert "plans only for a model that is given by name" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.alone
def test_a_callback_stops_all_ranks_and_keeps_its_notes_and_the_ranks_are_quiet(model_folder, capfd):
    callback, network = StopAt(2), tiny.load(model_folder("llama"))
    network.register_buffer("turns", torch.tensor([1j, 2], dtype=torch.complex128))
    capfd.readouterr()
    with Model(network, devices=2, callbacks=[callback], logging_steps=1, verbose=False) as model:
        history = model.fit(tiny.token_rows("llama"), batch_size=4)
    assert len(history["loss"]) == 2 and callback.losses == history["loss"]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128, torch.uint16])
def test_a_buffer_of_any_type_survives(dtype):
    network, buffer = (
        torch.nn.Linear(2, 1),
        (torch.arange(6).view(2, 3) * (1 + 2j if dtype.is_complex else 1)).to(dtype),
    )
    network.register_buffer("table", buffer.clone())
    before = network.weight.detach().clone()
    with Model(network, loss=torch.nn.MSELoss(), verbose=False) as model:
        model.fit(torch.ones(4, 2), torch.ones(4))
    assert torch.equal(network.table, buffer) and not torch.equal(network.weight, before)
