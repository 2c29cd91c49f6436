"""What one call of a `Model` leaves to the next, and keywords that it does not have."""

import json

import pytest
import torch
from torch import nn

from ds_toolkit import Model, UserError, generate
from ds_toolkit.config.defaults import choose_strategy
from tests.support import tiny
from tests.support.recommender import Plain, Recommender, window, wrapped


def test_the_rate_and_the_batch_size_hold_for_later_calls():
    module, plain = Recommender(), Plain()
    with wrapped(module) as model:
        model.fit(window(0), epochs=2, batch_size=11, learning_rate=2e-3, shuffle=False)
        with pytest.raises(UserError, match="at least 1"):
            model.fit(window(1), batch_size=0, learning_rate=1)
        history = model.fit(window(1), shuffle=False)
        assert (history["learning_rate"], history["step"]) == ([2e-3], [9])
        for seed in (0, 0, 1):
            plain.epoch(window(seed), 2e-3)
        plain.assert_equals(module)
        # New ranks have a new optimizer, and the same settings.
        model.close()
        history = model.fit(window(1))
        assert (history["learning_rate"], history["step"]) == ([2e-3], [3])


def test_a_resumed_model_takes_the_batch_size_of_its_own_call(model_folder, tmp_path):
    rows, flags = tiny.token_rows("llama", 8), {"output_dir": tmp_path / "out", "save_steps": 1, "verbose": False}
    with Model(tiny.load(model_folder("llama")), **flags) as model:
        model.fit(rows, batch_size=4)
    resumed = Model(tiny.load(model_folder("llama")), resume_from_checkpoint="latest", **flags)
    with resumed, pytest.raises(UserError, match=r"global.batch"):
        resumed.fit(rows)


def test_the_length_and_the_validation_rows_are_one_calls_own():
    with wrapped(Recommender(), learning_rate=0.01) as model:
        first = model.fit(window(0), validation_data=window(2), max_steps=1, batch_size=11)
        second = model.fit(window(1))
    assert "val_loss" in first and "val_loss" not in second
    assert (second["learning_rate"], second["step"]) == ([0.01], [4])


@pytest.mark.parametrize(("flags", "usual"), [({}, 5e-5), ({"lora_rank": 2}, 2e-4)])
def test_a_hugging_face_model_starts_at_the_commands_rate(flags, usual, model_folder):
    rows = tiny.token_rows("llama", 4)
    with Model(tiny.load(model_folder("llama")), verbose=False, **flags) as model:
        rates = [model.fit(rows, learning_rate=given)["learning_rate"] for given in (None, 2e-3, None)]
    assert rates == [[usual], [2e-3], [2e-3]]


def test_a_deepspeed_file_wins_over_the_defaults_of_fit(tmp_path):
    content = {"zero_optimization": {"stage": 1}, "train_batch_size": 64}
    (tmp_path / "zero.json").write_text(json.dumps(content | {"optimizer": {"type": "AdamW", "params": {"lr": 0.03}}}))
    model = wrapped(Recommender(), deepspeed=str(tmp_path / "zero.json"))
    settings = choose_strategy(model._settings({}), ranks=1)[0]
    assert (settings.forwarded["learning_rate"], settings.global_batch_size) == (0.03, 64)


def linear(**flags):
    return Model(nn.Linear(1, 1), loss=nn.MSELoss(), **flags)


ROWS = (torch.zeros(2, 1), torch.zeros(2, 1))


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda: linear(lr=0.1), "Did you mean learning_rate"),
        (lambda: linear(batch_size=8), "Did you mean global_batch_size"),
        (lambda: linear(epochs=2), "Give `epochs` to `fit`"),
        (lambda: linear().fit(ROWS, lr=0.1), "Did you mean learning_rate"),
        (lambda: linear().fit(ROWS, num_train_epochs=2), "Did you mean epochs"),
        (lambda: linear().fit(ROWS, weight_decay=0.1), "Give `weight_decay` to `Model`"),
        (lambda: linear().predict(ROWS, batch_size=2), "Give `per_device_eval_batch_size` to `Model`"),
        (lambda: generate("m", "a", output="o.jsonl"), "Did you mean output_file"),
    ],
)
def test_the_keyword_that_was_meant_is_named(call, phrase):
    with pytest.raises(UserError, match=phrase):
        call()
