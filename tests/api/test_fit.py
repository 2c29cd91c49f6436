"""`ds_toolkit.Model`. Under `on_ranks` a script runs as under a launcher. An example starts ranks from Python."""

import copy
import json
import os
import signal

import datasets
import pandas as pd
import pytest
import torch
from safetensors.torch import load_model
from torch import nn
from transformers import AutoModelForCausalLM, TrainerCallback

import ds_toolkit
from ds_toolkit import Model, UserError
from tests.support import reference, tiny
from tests.support.ranks import exhaustive, on_ranks
from tests.support.recommender import Plain, Recommender, tensors, window, wrapped


def two_windows(strategy, folder):
    module, plain = Recommender(), Plain()
    model = wrapped(module, strategy=strategy, per_device_train_batch_size=3, metrics={"mean": lambda y, _: y.mean()})
    assert model.evaluate(window(2))["loss"] == pytest.approx(plain.loss(window(2)).item(), rel=1e-5)
    stream = torch.get_rng_state()
    history = model.fit(
        window(0), validation_data=window(2), epochs=2, batch_size=11, learning_rate=0.05, shuffle=False
    )
    assert torch.equal(stream, torch.get_rng_state())
    assert history["loss"] == pytest.approx([plain.epoch(window(0), 0.05) for _ in range(2)], rel=1e-5)
    assert history.history["val_loss"][-1] == pytest.approx(plain.loss(window(2)).item(), rel=1e-5)
    plain.assert_equals(module)

    # The caller's own changes count, and Adam's moments stay.
    for each in (module, plain.model):
        each.mix.bias.data += 1
    history = model.fit(window(1, rows=15), batch_size=11, learning_rate=0.02, shuffle=False)
    assert history["step"] == [8] and history["loss"] == pytest.approx(
        [plain.epoch(window(1, rows=15), 0.02)], rel=1e-5
    )
    plain.assert_equals(module)
    assert module.favourite() == plain.model.favourite() and module.config == {"width": 4}
    wanted = plain.model(tensors(window(3, rows=1))[0]).detach()
    torch.testing.assert_close(model.predict(window(3, rows=1).drop(columns="clicked")), wanted)
    assert model.evaluate(window(3, rows=1))["mean"] == pytest.approx(wanted.item(), rel=1e-4)
    model.save(folder)
    if os.environ.get("RANK", "0") == "0":
        load_model(loaded := Recommender(), folder / "model.safetensors")
        plain.assert_equals(loaded)
    model.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "ranks"),
    [("ddp", 2), ("zero2", 2), ("zero3", 2), exhaustive("zero1", 3), exhaustive("zero2-offload", 2)],
)
def test_a_plain_module_equals_one_process_over_two_windows(strategy, ranks, tmp_path):
    on_ranks(two_windows, [strategy, tmp_path / "saved"], ranks, timeout=600).succeeded()


class Branching(nn.Module):
    """Rows with a negative first column take a layer of their own, and no row takes the third."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.common, self.rare, self.idle = (nn.Linear(2, 1) for _ in range(3))

    def forward(self, rows):
        return torch.stack([self.common(row) + (self.rare(row) if row[0] < 0 else 0) for row in rows])


def branches():
    module, plain = Branching(), Branching()
    rows = torch.rand(24, 2)
    # One micro-batch of one rank in the first and third steps, and none in the second and fourth.
    rows[[0, 17], 0] = -1
    targets = rows.sum(dim=1, keepdim=True)
    with Model(module, loss=nn.MSELoss(), strategy="ddp", per_device_train_batch_size=1, weight_decay=0.1) as model:
        model.fit(rows, targets, batch_size=6, learning_rate=0.05, shuffle=False)
    groups = [{"params": list(plain.parameters())[at::2], "weight_decay": 0.1 * (1 - at)} for at in (0, 1)]
    optimizer = torch.optim.AdamW(groups, lr=0.05)
    for batch, wanted in zip(rows.split(6), targets.split(6), strict=True):
        nn.functional.mse_loss(plain(batch), wanted).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert reference.distance(reference.weights(module), reference.weights(plain)) < 1e-5


@pytest.mark.slow
def test_ddp_passes_over_weights_that_a_step_did_not_use():
    on_ranks(branches, [], ranks=2).succeeded()


def test_in_the_callers_own_process(tmp_path, monkeypatch):
    inherited_by_later_ranks = {"OMP_NUM_THREADS", "DS_ACCELERATOR"}
    for name in inherited_by_later_ranks:
        monkeypatch.delenv(name, raising=False)
    two_windows("single", tmp_path / "saved")
    assert not inherited_by_later_ranks & set(os.environ)


def language_model(strategy, folder, output):
    module, plain, rows = AutoModelForCausalLM.from_pretrained(folder), tiny.load(folder), tiny.token_rows("llama")
    own = ("num_train_epochs", "train_sampling_strategy")
    flags = {name: value for name, value in reference.RECIPE.items() if name not in own}
    with Model(module, strategy=strategy, lr_scheduler_type="linear", generation_max_length=4, **flags) as model:
        history = model.fit(datasets.Dataset.from_list(rows), epochs=2, shuffle=False)
        assert history["loss"] == pytest.approx([line["loss"] for line in reference.train(plain, rows)], rel=1e-4)
        assert reference.distance(reference.weights(module), reference.weights(plain)) < reference.TOLERANCE
        assert len(model.predict([{"prompt": "ab"}, {"prompt": "c"}, {"prompt": "def"}])) == 3
        model.save(output)
    # Nothing of ZeRO-3 is left to shard the next model.
    assert reference.weights(tiny.load(folder)).numel() == reference.weights(plain).numel()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["zero3", exhaustive("pipeline")])
def test_a_hugging_face_model_equals_one_process(strategy, model_folder, tmp_path):
    on_ranks(language_model, [strategy, model_folder("llama"), tmp_path], 2).succeeded()
    assert tiny.load(tmp_path).config.use_cache


def as_file(frame, path):
    frame.to_csv(path / "rows.csv", index=False)
    return path / "rows.csv"


FORMS = {
    "file": as_file,
    "dataset": lambda frame, _: datasets.Dataset.from_pandas(frame),
    "records": lambda frame, _: frame.to_dict("records"),
    "pair": lambda frame, _: (frame.drop(columns="clicked"), frame["clicked"]),
    "items": lambda frame, _: [(row, row.pop("clicked")) for row in frame.to_dict("records")],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_trains_alike(form, tmp_path):
    module, plain = Recommender(), Plain()
    wrapped(module).fit(FORMS[form](window(0), tmp_path), batch_size=11, learning_rate=0.05, shuffle=False)
    plain.epoch(window(0), 0.05)
    plain.assert_equals(module)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_matrix_and_any_reduction(reduction):
    torch.manual_seed(0)
    module, features, classes = nn.Linear(3, 4), torch.randn(9, 3), torch.randint(4, (9,))
    model = Model(module, loss=nn.CrossEntropyLoss(reduction=reduction), targets="y", verbose=False)
    wanted = nn.functional.cross_entropy(module(features), classes).item()
    assert model.evaluate(features.numpy(), classes.numpy())["loss"] == pytest.approx(wanted)
    model.close()
    assert model.evaluate(pd.DataFrame(features.numpy()).assign(y=classes.numpy()))["loss"] == pytest.approx(wanted)


def test_a_matrix_keeps_the_order_of_its_columns():
    module, frame = nn.Linear(2, 1), pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 5.0]})
    model = Model(module, loss=nn.MSELoss(reduction="sum"), targets="y", verbose=False)
    torch.testing.assert_close(model.predict(frame), model.predict(frame[["b", "a"]]))
    assert model.evaluate(frame.assign(y=0))["loss"] == pytest.approx(model.predict(frame).square().mean().item())


def test_several_inputs_and_outputs():
    class Two(nn.Bilinear):
        def forward(self, first, second):
            return super().forward(first, second), self.weight.norm(), None

    module, inputs = Two(2, 3, 1), (torch.randn(5, 2), torch.randn(5, 3))
    model = Model(module, loss=lambda outputs, y: (outputs[0][:, 0] - y).square(), verbose=False)
    assert len(model.fit(inputs, torch.zeros(5), validation_data=(inputs, torch.zeros(5)))["val_loss"]) == 1
    torch.testing.assert_close(model.predict(inputs)[0], module(*inputs)[0])


def test_a_half_precision_module_keeps_small_updates_and_may_be_unfrozen(tmp_path):
    module = nn.Linear(1, 1).bfloat16()
    module.weight.data.fill_(1)
    module.bias.requires_grad_(False)
    model = Model(module, loss=lambda outputs, _: outputs, output_dir=tmp_path, verbose=False)
    model.fit(torch.ones(50, 1), torch.ones(50), batch_size=1, learning_rate=1e-3)
    assert module.weight.item() == pytest.approx(0.95, abs=0.004)
    module.bias.requires_grad_(True)
    with pytest.warns(UserWarning, match="starts anew"):
        model.fit(torch.ones(1, 1), torch.ones(1))
    assert (tmp_path / "replaced-1" / "checkpoint-50").exists() and (tmp_path / "checkpoint-1").exists()


def test_two_calls_shuffle_as_one_would():
    first, second = Recommender(), Recommender()
    wrapped(first).fit(window(0), epochs=2, batch_size=5)
    model = wrapped(second)
    for _ in range(2):
        model.fit(window(0), batch_size=5)
    assert torch.equal(reference.weights(first), reference.weights(second))


def test_another_process_goes_on_with_the_next_window(tmp_path):
    plain, options = Plain(), {"batch_size": 11, "learning_rate": 0.05, "shuffle": False}
    for day in range(3):
        module = Recommender()
        with wrapped(module, output_dir=tmp_path, resume_from_checkpoint="latest", allow_changes=True) as model:
            model.fit(window(day), **options)
        plain.epoch(window(day), 0.05)
        plain.assert_equals(module)
    assert [json.loads(line)["step"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()] == [3, 6, 9]


def test_ctrl_c_keeps_the_steps_so_far():
    def interrupt(outputs, targets):
        if outputs.requires_grad and not interrupt.has_fired:
            interrupt.has_fired = True
            signal.raise_signal(signal.SIGINT)
            while not ds_toolkit.distributed.signals.requested():
                pass
        return nn.functional.binary_cross_entropy_with_logits(outputs, targets)

    interrupt.has_fired, module, plain = False, Recommender(), Plain()
    model = Model(module, loss=interrupt, targets="clicked", verbose=False)
    with pytest.raises(KeyboardInterrupt):
        model.fit(window(0), batch_size=11, learning_rate=0.05, shuffle=False)
    model.fit(window(1), batch_size=11, learning_rate=0.05, shuffle=False)
    plain.epoch(window(0)[:11], 0.05)
    plain.epoch(window(1), 0.05)
    plain.assert_equals(module)


class Updates(TrainerCallback):
    """Notes the first layer's weight and whether it has a gradient, before and after each update."""

    def __init__(self):
        self.seen = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        weight = next(model.parameters())
        self.seen.append((weight.detach().clone(), weight.grad is not None))

    on_optimizer_step = on_pre_optimizer_step


def test_fp16_repeats_a_step_unseen_by_batch_norms_and_callbacks():
    """Targets this large overflow at any loss scale above 1."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    plain, rows, targets, updates = copy.deepcopy(module), torch.randn(8, 3), torch.randn(8, 1) * 1e6, Updates()
    with Model(module, loss=nn.MSELoss(), fp16=True, optim="sgd", callbacks=[updates], verbose=False) as model:
        model.fit((rows, targets), batch_size=8, learning_rate=1e-7, shuffle=False)
    start = reference.weights(plain)
    nn.functional.mse_loss(plain(rows), targets).backward()
    torch.optim.SGD(plain.parameters(), 1e-7).step()
    assert reference.distance(reference.weights(module) - start, reference.weights(plain) - start) < 5e-3
    assert module[1].num_batches_tracked == 1
    torch.testing.assert_close(module[1].running_mean, plain[1].running_mean, rtol=0, atol=1e-3)
    (before, had_gradient), (after, has_gradient) = updates.seen
    assert had_gradient and has_gradient and not torch.equal(before, after)


MATRIX = (torch.randn(8, 3), torch.arange(8) % 2)


@pytest.mark.parametrize(
    ("module", "options", "data", "phrase"),
    [
        (Recommender(), {"loss": None}, window(0), "needs a `loss`"),
        (Recommender(), {"targets": "click"}, window(0), "no column 'click'"),
        (Recommender(), {"stratgy": "ddp"}, window(0), "Did you mean strategy"),
        (Recommender(), {"lora_rank": 4}, window(0), "this one is built"),
        (Recommender(), {"inputs": ["user"]}, window(0), "fails on its inputs"),
        (Recommender(), {"loss": lambda y, _: y.softmax(0).max()}, window(0), "depends on the rows beside it"),
        (Recommender(), {}, torch.utils.data.DataLoader([]), "any row"),
        (nn.Linear(3, 2), {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]))}, MATRIX, "reduction='none'"),
        (nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)), {"per_device_train_batch_size": 2}, MATRIX, "LayerNorm"),
        (nn.Embedding(3, 1, sparse=True), {}, MATRIX, "sparse=False"),
    ],
)
def test_mistakes_are_named_and_change_nothing(module, options, data, phrase):
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(UserError, match=phrase):
        Model(module, **{"loss": nn.BCEWithLogitsLoss(), "targets": "clicked"} | options).fit(data)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ({"freeze_embeds": True}, "`freeze_embeddings` is about building"),
        ({"evaluation_strategy": "steps"}, "`eval_strategy` follows from the calls"),
        ({"eval_data_file": "rows.jsonl"}, "`validation_file` follows from the calls"),
        ({"lora_r": 4, "loss": nn.MSELoss()}, "`lora_rank` is about building"),
    ],
)
def test_a_refused_flag_is_refused_by_its_old_name_too(flags, phrase):
    with pytest.raises(UserError, match=phrase):
        Model(nn.Linear(3, 1), **flags)
