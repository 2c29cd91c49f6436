"""Training on rows with images equals one plain PyTorch process, on any layout."""

import copy
import re
from functools import cache, partial

import peft
import pytest
import torch

from ds_toolkit.utils.text import printable
from tests.support import fault_injection, preferences, reference, vision
from tests.support.parity import strategy_flags
from tests.support.ranks import exhaustive, read_json, read_lines, toolkit, write_lines

pytestmark = pytest.mark.slow
_PROJECTOR, _TOWER = "projector|connector|merger", "vision_tower|vision_model|visual"


@pytest.fixture(scope="session")
def vlm_folder(tmp_path_factory):
    return cache(lambda kind: vision.save(tmp_path_factory.mktemp(kind), kind))


def is_tower(name):
    return bool(re.search(_TOWER, name) and not re.search(_PROJECTOR, name))


def of_vision(model):
    """The tower's and the projector's weights. A bias of keys has no true gradient, so Adam follows its rounding."""
    named = ((name, each) for name, each in model.named_parameters() if re.search(f"{_TOWER}|{_PROJECTOR}", name))
    return torch.cat([each.detach().flatten() for name, each in named if not re.search("(k_proj|qkv).*bias", name)])


@pytest.fixture
def trains(vlm_folder, tmp_path):
    """Trains, holds each step and the final weights against the reference, and returns run.json."""

    def run(kind, strategy, is_dpo=False, **options):
        folder, output = vlm_folder(kind), tmp_path / "out"
        rows = (vision.pairs if is_dpo else vision.chats)(tmp_path)
        values = reference.RECIPE | strategy_flags(strategy, tmp_path) | {"per_device_train_batch_size": 2}
        values |= {"model_name_or_path": folder, "output_dir": output, "beta": preferences.BETA if is_dpo else None}
        values |= {"train_file": write_lines(tmp_path / "rows.jsonl", rows), "validation_file": tmp_path / "rows.jsonl"}
        result = toolkit("train", **values | options).succeeded()

        def base():
            return (reference.rounded_to_4_bits if options.get("load_in_4bit") else vision.load)(folder)

        model, plain, thaws = base(), vision.Reference(folder), options.get("freeze_vision_tower") is False
        start = copy.deepcopy(model)
        if options.get("lora_rank"):
            frozen = _PROJECTOR if thaws else f"{_PROJECTOR}|{_TOWER}"
            model = reference.with_lora(model, options["lora_rank"], exclude_modules=f".*({frozen}).*")
        for name, parameter in model.named_parameters():
            parameter.requires_grad &= thaws or not is_tower(name)
        loss = partial(plain.dpo, model, start) if is_dpo else partial(plain.supervised, model)
        before = reference.weights(model)
        reference.assert_same_log(
            output, reference.train(model, rows, loss=vision.stepping_idle_parts(model, loss, rows[:1]))
        )
        saved = peft.PeftModel.from_pretrained(base(), output) if options.get("lora_rank") else vision.load(output)
        assert reference.distance(before, reference.weights(model)) > 10 * reference.TOLERANCE
        assert reference.distance(reference.weights(saved), reference.weights(model)) < reference.TOLERANCE
        assert reference.distance(of_vision(saved), of_vision(model)) < reference.TOLERANCE
        record = read_json(output / "run.json")
        assert record["evaluations"][-1]["eval_loss"] == pytest.approx(loss(rows).item(), rel=1e-4)
        assert (
            vision.Reference(output).inputs(turns := rows[0].get("messages") or rows[0]["prompt"]).keys()
            == plain.inputs(turns).keys()
        )
        assert result.err == "" and record["data"]["train"]["images"] == 9
        return record

    return run


CELLS = [(kind, each, thaws) for kind in vision.KINDS for each in ("single", "ddp", "zero3") for thaws in (False, True)]
USUAL = [("idefics3", "zero3", True), ("qwen2_5_vl", "single", False)]


@pytest.mark.parametrize(
    ("kind", "strategy", "thaws"), [each if each in USUAL else exhaustive(*each) for each in CELLS]
)
def test_images_equal_one_process(kind, strategy, thaws, trains):
    record = trains(kind, strategy, freeze_vision_tower=False if thaws else None)
    packs = kind in ("idefics3", "llava")
    assert record["fast_paths"]["packed_rows"] == packs == bool(record["training"]["shared_tokens"])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "strategy", "options"),
    [
        ("llava", "zero1", {}),
        ("idefics3", "single", {"torch_compile": True}),
        ("gemma3", "zero2", {"freeze_vision_tower": False, "activation_checkpointing": True}),
        ("idefics3", "zero2-offload", {"lora_rank": 4, "tiled_mlp": True, "activation_offloading": True}),
        ("qwen2_5_vl", "zero3-offload", {"lora_rank": 4, "freeze_vision_tower": False}),
        ("llava", "zero3", {"lora_rank": 4, "load_in_4bit": True}),
        ("idefics3", "ddp", {"is_dpo": True, "lora_rank": 4}),
        ("qwen2_5_vl", "zero3", {"is_dpo": True}),
        ("llava", "zero2", {"is_dpo": True, "dataloader_num_workers": 1}),
        ("gemma3", "single", {"is_dpo": True}),
    ],
)
def test_images_with_other_features(kind, strategy, options, trains):
    trains(kind, strategy, **options)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "ranks", "beams"),
    [
        ("qwen2_5_vl", 1, 1),
        ("gemma3", 1, 1),
        ("idefics3", 2, 1),
        ("llava", 2, 1),
        ("idefics3", 1, 2),
        ("qwen2_5_vl", 2, 2),
    ],
)
def test_generation_sees_each_row_s_own_images(kind, ranks, beams, vlm_folder, tmp_path):
    """Under ZeRO-3, where some batches have only text."""
    asked = [row["messages"][:-1] for row in vision.chats(tmp_path)[:8]]
    values = {"input_file": write_lines(tmp_path / "in.jsonl", [{"messages": each} for each in asked])}
    values |= {"output_file": tmp_path / "out.jsonl", "max_new_tokens": 6, "batch_size": 1 + ranks % 2 * 2}
    values |= {"model_name_or_path": vlm_folder(kind), "strategy": "zero3" if ranks > 1 else None}
    toolkit("generate", ranks=ranks, num_beams=beams, **values).succeeded()
    plain, model = vision.Reference(vlm_folder(kind)), vision.load(vlm_folder(kind))
    with torch.no_grad():
        expected = [plain.answer(model, each, 6, num_beams=beams) for each in asked]
    assert [line["output"] for line in read_lines(values["output_file"])] == expected


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "strategy", "options"),
    [
        ("idefics3", "ddp", {"lora_rank": 8}),
        ("idefics3", "zero3", {"freeze_vision_tower": False}),
        ("llava", "zero2", {}),
        ("qwen2_5_vl", "single", {"freeze_vision_tower": False}),
        ("gemma3", "zero3", {"freeze_vision_tower": False, "activation_checkpointing": True}),
        ("gemma3", "single", {"lora_rank": 8}),
    ],
)
@pytest.mark.alone
def test_the_plan_counts_the_vision_tower(kind, strategy, options, tmp_path):
    """The tower is large enough to set the peak."""
    square = {"height": 96, "width": 96}
    images = {
        "idefics3": {"size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 96}},
        "llava": {"size": {"shortest_edge": 96}, "crop_size": square},
        "qwen2_5_vl": {"size": {"shortest_edge": 96 * 96, "longest_edge": 128 * 128}},
        "gemma3": {"size": square},
    }
    tower = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 5, "image_size": 96}
    processor = {"image_seq_len": 144} if kind == "idefics3" else {}
    folder = vision.save(tmp_path / kind, kind, {}, tower, images[kind], processor)
    values = {"model_name_or_path": folder, "train_file": write_lines(tmp_path / "rows.jsonl", vision.chats(tmp_path))}
    values |= {
        "ranks": 1 + (strategy != "single"),
        "strategy": strategy,
        "output_dir": tmp_path / "out",
        "max_steps": 2,
    }
    values |= {"global_batch_size": 11, "per_device_train_batch_size": 2, "train_sampling_strategy": "sequential"}
    out = toolkit("train", plans=True, save_strategy="no", **values | options).succeeded().out
    plan = read_json(tmp_path / "out" / "run.json")["plan"]
    assert plan, out
    assert plan["predicted_peak_bytes"] == pytest.approx(plan["measured_peak_bytes"], rel=0.05)


@pytest.mark.exhaustive
def test_an_adapter_resumes_merges_and_chats(vlm_folder, tmp_path):
    """On a model that a run on text would load without its tower."""
    rows, first, second = vision.chats(tmp_path), tmp_path / "first", tmp_path / "second"
    values = reference.RECIPE | {"model_name_or_path": vlm_folder("qwen3_5"), "lora_rank": 4, "max_pixels": 400}
    values |= {"train_file": write_lines(tmp_path / "rows.jsonl", rows), "save_strategy": "steps", "save_steps": 3}
    toolkit("train", ranks=2, strategy="zero3", output_dir=first, **values).succeeded()
    toolkit("train", resume_from_checkpoint=first / "checkpoint-3", output_dir=second, **values).succeeded()
    losses = [[line["loss"] for line in read_lines(each / "metrics.jsonl")] for each in (first, second)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)

    toolkit("export", first / "checkpoint-6", output_dir=tmp_path / "merged").succeeded()
    turns = [{"role": "user", "content": [rows[0]["messages"][0]["content"][1], {"type": "text", "text": "What?"}]}]
    expected = vision.Reference(tmp_path / "merged").answer(vision.load(tmp_path / "merged"), turns, 5)
    typed = partial(fault_injection.type_lines, "/image none.png", "Why?", f"/image {tmp_path / '0.png'}", "What?")
    result = toolkit("chat", second, max_new_tokens=5, inject=typed).succeeded()
    assert result.out.endswith(f"{printable(expected)}\n") and "there is no image" in result.out + result.err

    vision.picture(tmp_path / "2.png", seed=9, size=(16, 40))
    toolkit("train", resume_from_checkpoint="latest", output_dir=first, **values).refused("by another image")
