"""Any value that a row may hold can be written as a JSON line."""

from datetime import date
from types import SimpleNamespace

from ds_toolkit.generation.journal import Journal
from ds_toolkit.generation.sampling import Sample
from ds_toolkit.report.records import write_predictions
from ds_toolkit.tasks.parts.generated import Generated
from ds_toolkit.utils.text import json_line

CUT_EMOJI = {"prompt": "é", "note": "\ud83d"}


def test_text_stays_readable_and_other_types_become_text():
    row = {"text": "é😀\n", "day": date(2020, 1, 2), "image": b"abc"}
    assert json_line(row) == '{"text": "é😀\\n", "day": "2020-01-02", "image": "<3 bytes>"}\n'
    assert json_line(["é"], ensure_ascii=True) == '["\\u00e9"]\n'


def test_predictions_keep_half_a_surrogate_pair(tmp_path):
    rows = SimpleNamespace(records=lambda: [SimpleNamespace(fields=CUT_EMOJI)])
    write_predictions(path := tmp_path / "predictions.jsonl", rows, [{"prediction": "x"}])
    assert path.read_text("utf-8") == '{"prompt": "é", "note": "\\ud83d", "prediction": "x"}\n'


def test_generated_outputs_keep_half_a_surrogate_pair(tmp_path):
    journal = Journal(tmp_path / "outputs.jsonl")
    with journal.held():
        journal.append([Sample(0, 0)], [Generated("ü", "stop")])
        journal.catch_up()
        journal.publish([(CUT_EMOJI, Sample(0, 0))])
    assert (
        journal.output.read_text("utf-8")
        == '{"prompt": "é", "note": "\\ud83d", "output": "ü", "finish_reason": "stop"}\n'
    )
