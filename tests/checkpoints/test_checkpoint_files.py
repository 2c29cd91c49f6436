"""The format, what damage does to it, and getting a model out of it."""

import json
import shutil
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as draw
from safetensors.torch import load_file, save_file

from ds_toolkit.checkpoints import output_folder
from ds_toolkit.checkpoints.export import export
from ds_toolkit.checkpoints.model import model_files
from ds_toolkit.checkpoints.pieces import PieceReader, Window, shard_file
from ds_toolkit.checkpoints.store import MANIFEST, writing
from ds_toolkit.checkpoints.tensor_files import TensorSpec, as_safetensors, fingerprint, write_file
from ds_toolkit.cli import export as export_command
from ds_toolkit.errors import ToolkitError, UserError, explaining_os_errors
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from tests.support import fault_injection, reference, tiny
from tests.support.ranks import exhaustive, read_json, toolkit


def entries(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_library_reads_what_is_streamed(tmp_path):
    tensors = {"a": torch.randn(3, 2).T, "b": torch.tensor(7), "é": torch.ones(0, 2), "d": torch.tensor([True])}
    tensor_specs = {name: TensorSpec.of(tensor) for name, tensor in tensors.items()} | {
        "a": TensorSpec((2, 3), torch.bfloat16)
    }
    written = write_file(tmp_path / "file", as_safetensors(tensor_specs, tensors.values()))
    assert written == fingerprint(tmp_path / "file")
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors | {"a": tensors["a"].bfloat16()}, rtol=0, atol=0)


def spread(whole, dimension, shards, runs):
    """As tensor parallelism and then ZeRO would: each part's pieces, on memory of its own."""
    offset = 0
    for shard in whole.chunk(shards, dimension):
        window = Window(whole.shape, *((0, offset) if dimension else (offset, 0)), shard.shape[1])
        offset, start = offset + shard.shape[dimension], 0
        for run in shard.flatten().chunk(runs):
            yield from window.pieces("weight/w", run.clone(), start)
            start += len(run)


LAYOUTS = draw.tuples(draw.integers(0, 1), draw.integers(1, 3), draw.integers(1, 7))


@settings(deadline=None, max_examples=60)
@given(draw.integers(1, 7), draw.integers(1, 7), LAYOUTS, LAYOUTS)
def test_any_layout_reads_any_other(tmp_path_factory, rows, columns, source, destination):
    whole, path = torch.arange(1.0, rows * columns + 1).view(rows, columns), tmp_path_factory.mktemp("p") / "shard"
    write_file(path, shard_file(list(spread(whole, *source))))
    for piece in spread(torch.zeros_like(whole), *destination):
        PieceReader([path]).fill(piece)
        assert torch.equal(
            piece.matrix, whole[piece.row :, piece.column :][: len(piece.matrix), : piece.matrix.shape[1]]
        )


def test_a_gap_is_never_read_as_zeros(tmp_path):
    write_file(tmp_path / "shard", shard_file(list(spread(torch.ones(4, 4), 0, 2, 1))[:1]))
    with pytest.raises(ToolkitError, match="each element"):
        PieceReader([tmp_path / "shard"]).fill(next(spread(torch.ones(4, 4), 1, 2, 1)))


@pytest.mark.slow
def test_ranks_share_the_writing_and_nothing_is_pickled(job):
    values, _ = job("llama", hidden_size=128, tie_word_embeddings=True)
    toolkit("train", ranks=2, **values | {"save_strategy": "steps", "max_steps": 1}).succeeded()
    checkpoint = values["output_dir"] / "checkpoint-1"
    assert {path.suffix for path in checkpoint.iterdir()} == {".json", ".safetensors"}
    assert sorted([*read_json(checkpoint / "checkpoint.json")["files"], "checkpoint.json"]) == entries(checkpoint)
    shares = [sum(tensor.numel() for tensor in load_file(path).values()) for path in checkpoint.glob("shard-*")]
    assert sum(shares) == 3 * reference.weights(tiny.load(values["output_dir"])).numel()
    assert max(shares) < 0.6 * sum(shares)


def test_a_generation_config_that_transformers_would_not_save(tmp_path):
    model = tiny.model("gpt2")
    model.generation_config.temperature = 0.7
    model_files.write_model_metadata(tmp_path, model, ModelSource(None, None, model.config, None, Head.CAUSAL_LM))
    assert read_json(tmp_path / "generation_config.json")["temperature"] == 0.7


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)


@pytest.mark.slow
def test_latest_passes_over_every_kind_of_damage(job):
    values, rows = job()
    values |= {"save_strategy": "steps", "save_steps": 1, "strategy": "zero2", "ranks": 2}
    toolkit("train", **values).succeeded()
    folder, shard = values["output_dir"], "shard-00001-000.safetensors"
    # As if it had been killed before its report.
    (folder / "run.json").unlink()
    flip_a_bit(folder / "checkpoint-6" / shard)
    (folder / "checkpoint-5" / shard).write_bytes(b"cut short")
    (folder / "checkpoint-4" / "checkpoint.json").write_text("[")
    flip_a_bit(folder / "checkpoint-3" / "state.json")
    (folder / "checkpoint-2" / shard).unlink()
    toolkit("train", resume_from_checkpoint=folder / "checkpoint-6", **values).refused("checksum")
    toolkit("export", folder / "checkpoint-6", output_dir=folder / "plain").refused("checksum")

    out = toolkit("train", resume_from_checkpoint="latest", save_total_limit=1, **values).succeeded().out
    assert out.count("Passing over") == 5 and f"Resuming from {folder / 'checkpoint-1'}" in out
    reference.assert_same_training(folder, values["model_name_or_path"], rows)
    assert (folder / "set-aside-1-checkpoint-5" / shard).read_bytes() == b"cut short"
    assert [path.name for path in folder.glob("checkpoint-*")] == ["checkpoint-6"]

    (folder / "checkpoint-6" / "checkpoint.json").write_text('{"format_version": 2}')
    toolkit("train", resume_from_checkpoint="latest", **values).refused("newer ds_toolkit")


@pytest.mark.slow
def test_a_kill_or_a_full_disk_in_a_save_leaves_the_checkpoint_before(job):
    values, rows = job()
    values |= {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1, "resume_from_checkpoint": "latest"}
    folder = values["output_dir"]
    assert toolkit("train", inject=partial(fault_injection.die_before_sealing, 4), **values).status == -9
    assert entries(folder) == [".checkpoint-4.partial", ".launches", ".lock", "checkpoint-2", "metrics.jsonl"]
    full = partial(fault_injection.in_step, 3, 1, fault_injection.fill_the_disk)
    toolkit("train", ranks=2, strategy="zero3", inject=full, **values).refused("Cannot write a checkpoint", status=1)
    assert entries(folder) == [".launches", "checkpoint-2", "metrics.jsonl"]
    toolkit("train", **values).succeeded()
    reference.assert_same_training(folder, values["model_name_or_path"], rows)


@pytest.mark.slow
def test_two_runs_cannot_write_to_one_folder(job):
    values, _ = job()
    with output_folder.held(values["output_dir"]):
        toolkit("train", ranks=2, resume_from_checkpoint="latest", **values).refused("Another run is writing")
        assert entries(values["output_dir"]) == [".lock"]


def test_a_model_that_is_cut_short_does_not_load(model_folder, tmp_path, monkeypatch):
    folder, staged = (shutil.copytree(model_folder("gpt2"), tmp_path / name) for name in ("out", "staged"))
    replace = type(folder).replace

    def crashing(path, target):
        replace(path, target)
        if path.suffix == ".safetensors":
            raise KeyboardInterrupt

    monkeypatch.setattr(type(folder), "replace", crashing)
    with pytest.raises(KeyboardInterrupt):
        model_files.move_staged_model(staged, folder)
    assert not (folder / "config.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "lora_rank"), [exhaustive("mixtral", 0), exhaustive("bart", 0), ("gpt2", 2)])
@pytest.mark.exhaustive
def test_a_checkpoint_exports_and_serves_as_a_model(kind, lora_rank, job, tmp_path, monkeypatch):
    values, rows = job(kind)
    values |= {"save_strategy": "steps", "lora_rank": lora_rank, "validation_file": values["train_file"]}
    quiet = ("--json", "--prediction_loss_only")
    scores = json.loads(toolkit("train", *quiet, ranks=2, strategy="zero3", **values).succeeded().out)
    checkpoint = shutil.move(values["output_dir"] / "checkpoint-6", tmp_path / "moved")

    monkeypatch.setattr(model_files, "_FILE_BYTES", 40_000)
    export(str(checkpoint), tmp_path / "plain", None, trust_remote_code=False)
    assert reference.mean_loss(tiny.load(tmp_path / "plain"), rows).item() == pytest.approx(
        scores["eval_loss"], rel=1e-5
    )
    stored = read_json(tmp_path / "plain" / "model.safetensors.index.json")["weight_map"]
    assert stored.keys() == load_file(values["model_name_or_path"] / "model.safetensors").keys()
    assert len(set(stored.values())) > 1

    toolkit("export", checkpoint, output_dir=tmp_path / "half", dtype="bfloat16").succeeded()
    assert read_json(tmp_path / "half" / "config.json")["dtype"] == "bfloat16"
    rounded = reference.weights(tiny.load(tmp_path / "plain")).bfloat16().float()
    assert torch.equal(reference.weights(tiny.load(tmp_path / "half")), rounded)

    again = toolkit("evaluate", *quiet, model_name_or_path=checkpoint, validation_file=values["train_file"], ranks=2)
    assert json.loads(again.succeeded().out) == pytest.approx(scores, rel=1e-5)


def test_a_full_checkpoint_has_no_dequantised_base(tmp_path):
    (checkpoint := tmp_path / "checkpoint-1").mkdir()
    (checkpoint / MANIFEST).touch()
    with pytest.raises(UserError, match="checkpoint-1 was not trained on a base in 4 bits"):
        export(str(checkpoint), tmp_path / "plain", None, False, "dequantized")
    assert list(tmp_path.iterdir()) == [checkpoint]


def test_export_expands_a_tilde_that_the_shell_left(monkeypatch, tmp_path):
    folders = []
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("ds_toolkit.compat.startup.quiet_libraries", lambda is_main: None)
    monkeypatch.setattr("ds_toolkit.checkpoints.export.export", lambda *given: folders.extend(given[:2]))
    export_command.export(["--model_name_or_path=~/run", "--output_dir=~/plain"])
    assert folders == [str(tmp_path / "run"), tmp_path / "plain"]


@pytest.mark.parametrize(
    "explaining", [partial(writing, "a checkpoint", "out"), partial(explaining_os_errors, "Cannot write", "Make room.")]
)
def test_a_failed_write_in_a_rust_library_gets_one_message(explaining, tmp_path):
    with pytest.raises(ToolkitError, match="No space left on device"), explaining():
        tiny.tokenizer().backend_tokenizer.save("/dev/full")
    with pytest.raises(ToolkitError, match="No such file or directory"), explaining():
        save_file({"weight": torch.ones(1)}, tmp_path / "absent" / "model.safetensors")
    with pytest.raises(KeyError), explaining():
        raise KeyError("a fault of another kind")
