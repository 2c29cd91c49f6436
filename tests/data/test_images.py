"""Rows with images: their layouts, their files, and what is refused before any training."""

import base64
import io
import json
import os
from pathlib import Path

import datasets
import pyarrow.parquet
import pytest
import transformers
from PIL import Image

from ds_toolkit import Model
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.data.formats.binary import read_parquet
from ds_toolkit.data.images import inspect_image, pixels_of
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError
from ds_toolkit.setup.job import build_job
from ds_toolkit.utils import hardware, notices
from tests.support import vision
from tests.support.ranks import write_lines


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(vision.save(tmp_path_factory.mktemp("qwen"), "qwen2_5_vl"))


@pytest.fixture
def job_of(model, tmp_path):
    for number, name in enumerate("ab"):
        vision.picture(tmp_path / f"{name}.png", number)

    def build(rows, strategy="single", **flags):
        file = write_lines(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        values = {"model_name_or_path": model, "train_file": str(file), "do_train": True, "global_batch_size": 2}
        return build_job(Settings.of(values | flags), PRESETS[strategy], World(hardware.CPU))

    return build


def shown(job, number=0):
    """A row as --dry_run has it, without the images' folders."""
    (row,) = job.train.take([number])
    text = job.task.encoder.show(row).replace("<|vision_start|>", "").replace("<|vision_end|>", "")
    for image in row["images"]:
        text = text.replace(image["path"], Path(image["path"]).name[-5:])
    return text


def chat(*content, answer="A cat"):
    return [{"role": "user", "content": list(content)}, {"role": "assistant", "content": answer}]


A, B, ANSWER = "[a.png, 24x12, 6 tokens]", "[b.png, 24x12, 6 tokens]", "<pad><s>assistant:\u27e6A cat<pad>\u27e7"
WHAT, ASKED = {"type": "text", "text": "What?"}, {"question": "What?", "answer": "A cat"}
SHAREGPT = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "A cat"}]


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"messages": chat({"type": "image", "path": "a.png"}, WHAT)}, f"{A}What?"),
        ({"messages": chat(WHAT, {"type": "image_url", "image_url": {"url": "a.png"}})}, f"What?{A}"),
        ({"messages": chat({"type": "image"}, WHAT, {"image": "a.png"}), "images": ["b.png"]}, f"{B}What?{A}"),
        ({"messages": chat({"type": "text", "value": "What?"}, {"type": "image_url", "value": "a.png"})}, f"What?{A}"),
        ({"conversations": SHAREGPT, "image": "a.png"}, f"{A}\nWhat?"),
        ({"instruction": "<image> or <image>?", "output": "A cat", "images": ["b.png", "a.png"]}, f"{B} or {A}?"),
        (ASKED | {"image": "a.png"}, f"{A}What?"),
        ({"file_name": "a.png", "text": "A cat"}, A),
    ],
)
def test_layouts(row, question, job_of):
    assert shown(job_of([row])) == f"<s>user:{question}{ANSWER}"


def test_a_pair_in_llama_factorys_layout_has_its_image(job_of):
    parts = {"type": "image_url", "value": "a.png"}, {"type": "text", "value": "What?"}
    job = job_of([{"chosen_messages": chat(*parts), "rejected_messages": chat(*parts, answer="A dog")}])
    assert job.task.name == "dpo" and shown(job).startswith(f"chosen: <s>user:{A}What?{ANSWER}")


def test_an_image_folder_with_its_metadata(job_of, tmp_path):
    for split in ("train", "test"):
        (folder := tmp_path / "set" / split).mkdir(parents=True)
        vision.picture(folder / "a.png", 0)
        (folder / "metadata.csv").write_text(f"file_name,label\na.png,{'A cat' if split == 'train' else 'A dog'}\n")
    assert shown(job_of(tmp_path / "set", source_prefix="What?")) == f"<s>user:{A}What?{ANSWER}"


@pytest.mark.parametrize("form", ["parquet", "dataset", "data address"])
def test_images_that_are_bytes_stay_out_of_the_token_cache(form, job_of, tmp_path):
    data, path = (tmp_path / "a.png").read_bytes(), tmp_path / "rows.parquet"
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([ASKED | {"image": {"bytes": data, "path": "x"}}]), path)
    elif form == "dataset":
        rows = datasets.Dataset.from_list([ASKED | {"images": [Image.open(io.BytesIO(data))]}])
        rows.save_to_disk(path := tmp_path / "saved")
    else:
        path = [ASKED | {"image": f"data:image/png;base64,{base64.b64encode(data).decode()}"}]
    rows = job_of(path).train
    (image,) = rows.take([0])[0]["images"]
    assert pixels_of(image).tobytes() == Image.open(tmp_path / "a.png").tobytes()
    assert data[100:200] not in Path(rows.table.cache_files[0]["filename"]).read_bytes()


def test_parquet_is_read_without_keeping_it(tmp_path):
    table = pyarrow.table({"image": [os.urandom(10_000) for _ in range(4000)]})
    pyarrow.parquet.write_table(table, path := tmp_path / "rows.parquet", row_group_size=100)
    before = pyarrow.total_allocated_bytes()
    assert max(pyarrow.total_allocated_bytes() for _ in read_parquet(path)) - before < path.stat().st_size / 3


def test_an_image_long_after_the_first_rows_is_found(job_of):
    rows = [{"messages": chat(WHAT)}] * 150 + [{"conversations": None, "messages": chat(WHAT), "image": "a.png"}]
    with notices.held() as said:
        job = job_of(rows)
    assert shown(job, 150) == f"<s>user:{A}What?{ANSWER}" and job.settings.freeze_vision_tower and not said
    text = job_of(rows[:150])
    assert text.source.processor is None and text.settings.freeze_vision_tower is None


def test_a_changed_image_is_noticed(job_of, tmp_path):
    rows = [ASKED | {"image": "a.png"}]
    before = job_of(rows).train
    digest, (image,) = before.digest(), before.take([0])[0]["images"]
    vision.picture(tmp_path / "a.png", seed=5)
    with pytest.raises(UserError, match="has changed"):
        pixels_of(image)
    assert job_of(rows).train.digest() != digest


@pytest.mark.parametrize(("named", "is_broken"), [("c.png", False), ("c.png", True), (" e\u0301.png ", False)])
def test_a_skipped_image_is_read_once_it_is_repaired(named, is_broken, job_of, tmp_path):
    rows, path = (
        [ASKED | {"image": "a.png"}, ASKED | {"image": named}],
        tmp_path / ("c.png" if "c" in named else "\u00e9.png"),
    )
    if is_broken:
        path.write_text("no image")
    assert len(job_of(rows, skip_bad_rows=True).train) == 1
    with notices.held() as said:
        job_of(rows, skip_bad_rows=True)
    assert "tokenised again" not in " ".join(said)
    vision.picture(path, 2)
    assert len(job_of(rows, skip_bad_rows=True).train) == 2


def test_rows_share_an_image_only_if_it_is_the_same(job_of):
    rows = [{"messages": chat(WHAT, {"type": "image", "path": name}, WHAT)} for name in ("a.png", "b.png", "a.png")]
    job = job_of(rows)
    first = job.train.take([0])[0]
    _, links = job.train.sequences.of_step(job.rows_ahead(), shares=True)
    assert sorted(links.tolist()) == [0, first["images"][0]["start"], first["source_size"]]


def test_an_image_is_never_learnt_or_cut_through(job_of):
    rows = [{"messages": [*chat(WHAT), *chat({"type": "image", "path": "a.png"})]}]
    (whole,) = job_of(rows, train_on_inputs=True).train.take([0])
    start, end = (whole["images"][0][key] for key in ("start", "end"))
    assert set(whole["labels"][start:end]) == {-100} and -100 not in whole["labels"][end:]
    (cut,) = job_of(rows, max_length=end - 1).train.take([0])
    assert (cut["input_ids"], cut["images"]) == (whole["input_ids"][:start], [])


@pytest.mark.parametrize(
    ("row", "flags", "phrase"),
    [
        ({"image": "none.png"}, {}, "line 2: there is no image"),
        ({"image": "rows.jsonl"}, {}, "is not an image"),
        ({"image": "half.png"}, {}, "cannot be read"),
        ({"image": "huge.png"}, {}, "has more than 89,478,485 pixels"),
        ({"image": "https://example.invalid/a.png"}, {}, "nothing is downloaded"),
        ({"image": "a.png", "question": "<image> and <image>?"}, {}, "1 image, but its text has 2 image markers"),
        ({"question": "<image>?"}, {}, "it has 0 images"),
        ({"question": "<|image_pad|>?"}, {}, "Remove that placeholder from the row"),
        ({"image": "a.png", "answer": "<image>"}, {}, "an answer has an image"),
        ({}, {"task": "kto"}, "images and the task kto"),
        ({}, {"strategy": "pipeline"}, "both images and stages"),
        ({}, {"processor_kwargs": {"patch_sise": 2}}, "patch_size"),
    ],
)
def test_what_is_wrong_is_named(row, flags, phrase, job_of, tmp_path):
    (tmp_path / "half.png").write_bytes((tmp_path / "a.png").read_bytes()[:400])
    if "huge" in json.dumps(row):
        Image.new("1", (10_000, 9_000)).save(tmp_path / "huge.png")
    with pytest.raises(UserError, match=phrase):
        job_of([ASKED | {"image": "a.png"}, ASKED | row], **flags)


def test_a_path_may_be_padded_and_have_its_accents_apart(job_of, tmp_path):
    path = vision.picture(tmp_path / "\u00e9.png", 0)
    (row,) = job_of([ASKED | {"image": " e\u0301.png "}]).train.take([0])
    assert row["images"][0]["path"] == path


def test_named_answers_and_file_names_that_are_no_images(job_of):
    labelled = job_of([{"image": "a.png", "text": "No", "kind": "A cat"}], target_column="kind")
    assert shown(labelled) == f"<s>user:{A}{ANSWER}"
    assert job_of([{"file_name": "a.py", "text": "print()"}]).source.processor is None


def test_the_python_interface_refuses_images(model, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    with (
        Model(vision.load(model), tokenizer=tokenizer, verbose=False) as loaded,
        pytest.raises(UserError, match="Only the commands"),
    ):
        loaded.fit([ASKED | {"image": vision.picture(tmp_path / "a.png", 0)}])


def test_flags_for_images_are_refused_without_any(job_of, model_folder):
    with pytest.raises(UserError, match="no row has an image"):
        job_of([ASKED], max_pixels=100)
    with pytest.raises(UserError, match="the model takes no images"):
        job_of([ASKED], freeze_vision_tower=True, model_name_or_path=str(model_folder("llama")))


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("L", 100, "png", (100, 100, 100)),
        ("I;16", 100 * 257, "png", (100, 100, 100)),
        ("P", (200, 0, 0), "gif", (200, 0, 0)),
        ("RGBA", (200, 0, 0, 0), "png", (255, 255, 255)),
        ("LA", (0, 255), "png", (0, 0, 0)),
        ("CMYK", (255, 0, 0, 0), "tiff", (0, 255, 255)),
    ],
)
def test_ordinary_modes(mode, colour, suffix, expected, tmp_path):
    Image.new(mode, (4, 2), colour).save(path := tmp_path / f"a.{suffix}")
    assert pixels_of(inspect_image(str(path), None)).getpixel((0, 0)) == expected


def test_an_image_is_upright_and_within_max_pixels(tmp_path):
    image, tags = Image.new("RGB", (80, 40)), Image.Exif()
    image.paste("white", (0, 0, 40, 40))
    # Stored on its side: the left half is the top.
    tags[0x0112] = 6
    image.save(tmp_path / "a.jpg", exif=tags)
    found = pixels_of(inspect_image(str(tmp_path / "a.jpg"), max_pixels=200))
    assert found.size == (10, 20) and found.getpixel((5, 2))[0] > 240 and found.getpixel((5, 17))[0] < 15
