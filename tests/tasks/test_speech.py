"""Speech recognition: audio files as users have them, Whisper's control tokens, scores, and the saved model."""

import datasets
import numpy as np
import pyarrow
import pytest
import soundfile
import torch
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

from ds_toolkit import Model
from ds_toolkit.data.audio import inspect_clip, samples_of
from ds_toolkit.data.fields import BadRowError
from ds_toolkit.data.sources.readers import dataset_source, file_source
from ds_toolkit.errors import UserError
from ds_toolkit.metrics.error_rates import error_scorer
from tests.support import speech
from tests.support.in_process import Run
from tests.support.ranks import write_lines
from tests.support.speech import RATE, tone


@pytest.fixture
def folder(model_folder):
    return model_folder("whisper")


@pytest.fixture
def rows(tmp_path):
    return speech.rows(tmp_path, 4)


def transcripts(folder, rows, **options):
    model, processor = AutoModelForSpeechSeq2Seq.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    found = (model.generate(speech.features(folder, row), max_new_tokens=44, **options)[0] for row in rows)
    return [processor.decode(tokens, skip_special_tokens=True).strip() for tokens in found]


def test_the_loss_is_that_of_transformers_recipe(folder, rows):
    run = Run(folder, rows)
    expected = speech.loss(folder, AutoModelForSpeechSeq2Seq.from_pretrained(folder), rows).item()
    assert run.task.name == "speech_recognition" and run.loss() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "flags", [{}, {"language": "German", "speech_task": "translate"}, {"language": "en-US", "generation_num_beams": 2}]
)
def test_transcripts_are_those_of_generate(flags, folder, rows):
    """Without a language, the model detects it."""
    options = {"task": flags.get("speech_task", "transcribe"), "num_beams": flags.get("generation_num_beams", 1)}
    options["language"] = {"German": "de", "en-US": "en"}.get(flags.get("language"))
    found = Run(folder, [{"audio": row["audio"]} for row in rows], "test", **flags).predictions()
    assert found == transcripts(folder, rows, **options) and len(set(found)) > 1


@pytest.mark.parametrize(
    ("suffix", "rate", "channels"), [("wav", 44_100, 2), ("flac", 8000, 1), ("mp3", 48_000, 2), ("ogg", 22_050, 1)]
)
def test_any_format_rate_and_channels_give_the_same_sound(suffix, rate, channels, tmp_path):
    sound = tone(440, rate=rate)
    soundfile.write(
        path := tmp_path / f"clip.{suffix}", np.stack([2 * sound, 0 * sound], 1) if channels == 2 else sound, rate
    )
    found = samples_of(inspect_clip(str(path), 1), RATE)
    assert len(found) == RATE // 2 and np.abs(found - tone(440)).max() < 0.02


def test_clips_beside_the_file_in_a_dataset_and_as_numbers(folder, rows, tmp_path, tmp_path_factory):
    def features(source):
        run = Run(folder, source, language="en")
        return run.task.collator.features(run.rows)

    path, samples = tmp_path / "0.wav", soundfile.read(rows[0]["audio"])[0]
    info = datasets.DatasetInfo(features=datasets.Features(audio=datasets.Audio(), sentence=datasets.Value("string")))
    table = pyarrow.table({"audio": [{"bytes": path.read_bytes(), "path": "gone.wav"}], "sentence": ["ab"]})
    stored = datasets.Dataset(table, info)
    stored.to_parquet(parquet := tmp_path_factory.mktemp("stored") / "rows.parquet")
    (tmp_path / "metadata.csv").write_text("file_name,transcription\n0.wav,ab\n")
    sources = [
        file_source(str(tmp_path / "metadata.csv"), ""),
        file_source(str(tmp_path), ""),
        file_source(str(parquet), ""),
        dataset_source("rows", stored),
    ]
    for source in (*sources, [{"audio": {"array": samples.tolist(), "sampling_rate": RATE}, "text": "ab"}]):
        torch.testing.assert_close(features(source), speech.features(folder, rows[0]))


@pytest.mark.parametrize(
    ("suffix", "spoil", "message"),
    [
        ("wav", lambda path: path.unlink(), "there is no audio file"),
        ("wav", lambda path: path.write_bytes(b""), "is empty"),
        ("wav", lambda path: soundfile.write(path, [], RATE), "has no samples"),
        ("wav", lambda path: soundfile.write(path, [np.nan], RATE, "FLOAT"), "not numbers"),
        ("mp3", lambda path: path.write_text("<html>Not found</html>"), "cannot be decoded"),
        *(
            (suffix, lambda path: path.write_bytes(path.read_bytes()[:-1500]), "is cut off|cannot be decoded")
            for suffix in ("wav", "flac", "mp3", "ogg")
        ),
    ],
)
def test_a_bad_file_gets_one_message_although_the_rows_were_cached(suffix, spoil, message, folder, rows, tmp_path):
    soundfile.write(path := tmp_path / f"clip.{suffix}", np.random.default_rng(0).normal(0, 0.1, 40_000), 44_100)
    source = file_source(str(write_lines(tmp_path / "rows.jsonl", [rows[0], rows[1] | {"audio": path.name}])), "")
    assert len(Run(folder, source).rows) == 2
    spoil(path)
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*({message})"):
        Run(folder, source)


@pytest.mark.parametrize("mode", ["CONSTANT", "VARIABLE"])
def test_an_mp3_without_a_length_header_is_never_read_in_part(mode, tmp_path):
    noise = np.random.default_rng(0).normal(size=110_250) * np.repeat([0.2, 1e-4], [22_050, 88_200])
    soundfile.write(path := tmp_path / "clip.mp3", noise, 44_100, bitrate_mode=mode, compression_level=0.5)
    # The header is in the first frame.
    data = path.read_bytes()
    path.write_bytes(data[data.index(b"\xff\xfb", 100) :])
    if mode == "CONSTANT":
        assert inspect_clip(str(path), 30)["seconds"] == pytest.approx(2.5, abs=0.1)
    else:
        with pytest.raises(BadRowError, match="without a length header"):
            inspect_clip(str(path), 30)


def test_a_changed_clip_changes_the_runs_identity_and_stops_a_running_one(folder, rows):
    run = Run(folder, rows)
    soundfile.write(rows[0]["audio"], tone(999), RATE)
    assert Run(folder, rows).table.digest() != run.table.digest()
    with pytest.raises(UserError, match="has changed since the run began"):
        run.loss()


def test_a_clip_past_the_window_is_left_out_and_counted(folder, rows):
    soundfile.write(rows[1]["audio"], tone(300, 1.01), RATE)
    run = Run(folder, [*rows[:3], rows[3] | {"text": "ab" * 30}])
    assert (len(run.rows), run.table.too_long) == (2, 2)
    assert (
        "Leaving out 2 rows of rows (row 2; row 4) as too long" in run.said and "The model hears 1 second" in run.said
    )
    with pytest.raises(UserError, match=r"the rows are too long\. The model hears"):
        Run(folder, rows[1:2])
    test = Run(folder, [*rows[:3], rows[3] | {"language": None}], "test")
    assert test.loss() == pytest.approx(Run(folder, rows[0:3:2]).loss())
    assert [each is None for each in test.predictions()] == [False, True, False, False] and "(row 2)" in test.said


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"language": "klingon"}, {}, "row 1: the model has no token for 'klingon'"),
        ({"language": ""}, {}, "row 1: 'language' is empty"),
        ({}, {"language": "fr"}, "--language: the model has no token for 'fr'"),
        ({"text": "a<|de|>"}, {}, "row 1: its transcript has the control token"),
        ({}, {"long_rows": "cut"}, "would not match its transcript"),
        ({}, {"task": "seq2seq"}, "its encoder reads audio"),
    ],
)
def test_refusals(change, flags, message, folder, rows):
    with pytest.raises(UserError, match=message):
        Run(folder, [rows[0] | change, rows[1]], **flags)


def test_error_rates_ignore_case_and_punctuation_and_weigh_rows_by_length():
    score = error_scorer(["Hello, World!", "a x c d", None, "नमस्ते"], ["hello world", "a b c", "left out", "नमस्त"])
    assert score(np.arange(3)) == pytest.approx({"wer": 2 / 5, "cer": 3 / 16})
    assert score(np.array([3])) == pytest.approx({"wer": 1, "cer": 1 / 5})


@pytest.mark.parametrize("is_object", [False, True])
def test_a_trained_model_remembers_its_language(is_object, folder, rows, tmp_path):
    rows = [{"audio": row["audio"], "text": row["text"]} for row in rows]
    with pytest.raises(UserError, match="must be told which language"):
        Run(folder, rows)
    given = AutoModelForSpeechSeq2Seq.from_pretrained(folder) if is_object else str(folder)
    with Model(given, language="de", verbose=False) as model:
        model.fit(rows, epochs=2, learning_rate=1e-2)
        own, scores = model.predict([row["audio"] for row in rows]), model.evaluate(rows)
        model.save(tmp_path / "saved")
    assert own == transcripts(tmp_path / "saved", rows)
    assert Run(tmp_path / "saved", rows, "validation").loss() == pytest.approx(scores["loss"], rel=1e-4)
