"""Rerankers: the layouts of their rows, their losses and scores, and the hand-over to `CrossEncoder`."""

import json

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder.evaluation import CrossEncoderRerankingEvaluator
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ds_toolkit import Model
from ds_toolkit.data.sources.readers import listed_source
from ds_toolkit.errors import UserError
from ds_toolkit.metrics.ranking import ranking_scores
from ds_toolkit.setup.rows import load_splits
from tests.support import labelled
from tests.support.in_process import Run

ROWS = labelled.ranked_rows(7)
PAIRS = [
    {"query": f"{row['query']}{at}", "passage": text, "label": int(text in row["pos"])}
    for at, row in enumerate(ROWS)
    for text in row["pos"] + row["neg"]
]


@pytest.fixture(scope="module")
def folder(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(model_folder("bert"), num_labels=1).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model_folder("bert")).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("loss", [None, "bce"])
def test_the_loss_is_the_plain_one_and_the_head_is_kept(loss, folder):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    expected = labelled.ranking_loss(model, tokenizer, ROWS, is_listwise=not loss).item()
    run = Run(folder, ROWS, reranking_loss=loss)
    assert run.task.name == "reranking" and not run.said
    assert (run.loss(), run.scores()["loss"]) == pytest.approx((expected, expected), rel=1e-5)


@pytest.mark.parametrize(
    "row",
    [
        {"query": "q", "positive": "a", "negative": ["b", "c"]},
        {"Anchor": "q", "Positive": "a", "Negative 1": "b", "Negative 2": "c", "Negative 3": ""},
        {"query": "q", "pos": "['a']", "neg": json.dumps(["b", "c"])},
        {
            "query": "q",
            "positive_passages": [{"title": "", "text": "a"}],
            "negative_passages": [{"text": "b"}, {"text": "c"}],
        },
        {"question": "q", "docs": ["a", "b", "c"], "labels": ["yes", False, "0"]},
    ],
)
def test_every_layout_gives_the_same_row(row, folder):
    found, expected = (Run(folder, [each]).rows[0] for each in (row, {"query": "q", "pos": ["a"], "neg": ["b", "c"]}))
    assert found | {"raw": 0} == expected | {"raw": 0} and found["items"] == 1


def test_scores_equal_those_of_sentence_transformers_for_lists_and_for_pairs(folder):
    samples = [
        {"query": f"{row['query']}{at}", "positive": row["pos"], "negative": row["neg"] + [f"z{k}" for k in range(9)]}
        for at, row in enumerate(ROWS)
    ]
    theirs = CrossEncoderRerankingEvaluator(samples, write_csv=False)(CrossEncoder(str(folder)))
    expected = {"ndcg_at_10": theirs["ndcg@10"], "mrr_at_10": theirs["mrr@10"], "map": theirs["map"]}
    pairs = [
        {"query": row["query"], "passage": text, "label": int(side == "positive")}
        for side in ("negative", "positive")
        for row in samples
        for text in row[side]
    ]
    for rows in (samples, pairs):
        scores = Run(folder, rows, "validation", per_device_eval_batch_size=1).scores()
        assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_a_tie_does_not_favour_the_positive():
    relevance = np.array([1.0, 0, 0, 0])
    assert ranking_scores(np.zeros(4), relevance, relevance > 0) == pytest.approx([1 / np.log2(5), 1 / 4, 1 / 4])


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([ROWS[0], ROWS[1] | {"pos": []}], {}, "rows, row 2: its query has no positive"),
        (
            [{"query": "q", "positive": text, "negative": "b"} for text in ("a", " ")],
            {},
            "row 2: its query has no positive",
        ),
        ([{"query": "q", "docs": ["a", "b"], "labels": [0, 0]}], {}, "row 1: its query has no positive"),
        ([{"query": "q", "docs": ["a", "b"], "labels": [1]}], {}, "row 1: it has 2 candidates and 1 value"),
        ([*PAIRS, PAIRS[0] | {"label": 3}], {"task": "reranking"}, f"row {len(PAIRS) + 1}: its relevance is 3"),
        (PAIRS, {"reranking_loss": "listwise"}, "row 1: it is one pair"),
        ([{"query": "q", "positive": "a"}], {"task": "reranking"}, "also needs texts that do not match"),
        ([ROWS[0] | {"neg": []}], {}, "has no negatives"),
    ],
)
def test_bad_rows_get_one_message(rows, flags, message, folder):
    with pytest.raises(UserError, match=message):
        Run(folder, rows, **flags)


def test_which_rows_mean_reranking(folder, model_folder):
    graded = [row | {"label": 3 * row["label"] + 0.5} for row in PAIRS]
    assert [Run(folder, rows).task.name for rows in (PAIRS, graded)] == ["reranking", "classification"]
    assert Run(model_folder("bert"), ROWS).task.name == "embedding"
    assert Run(model_folder("bert"), ROWS, task="reranking").task.source.config.num_labels == 1
    lonely = [*PAIRS, {"query": "new", "passage": "a", "label": 0}]
    assert f"whose query has no positive (row {len(lonely)})" in Run(folder, lonely, "validation").said


def test_negatives_are_limited_in_training_alone(folder):
    row = {"query": "q", "pos": ["a"], "neg": ["b", "c", "d"]}
    runs = (Run(folder, [row], split, max_negatives=2) for split in ("train", "validation"))
    assert [run.task.encoder.target_of(run.rows[0]) for run in runs] == [[1, 0, 0], [1, 0, 0, 0]]


def test_a_validation_split_holds_out_whole_queries(folder):
    task = Run(folder, PAIRS, validation_split=0.3).task
    splits = load_splits({"train": [listed_source("rows", PAIRS)]}, task)
    trained, held = (set(rows.values("checksum")) for rows in splits.values())
    assert (len(trained), len(held)) == (5, 2) and trained.isdisjoint(held)


def test_a_trained_model_predicts_as_cross_encoder_does(folder, tmp_path):
    texts = ROWS[0]["pos"] + ROWS[0]["neg"]
    with Model(str(folder), source_prefix="find: ", verbose=False) as model:
        before = model.evaluate(ROWS)["loss"]
        model.fit(ROWS, epochs=3, learning_rate=1e-3)
        assert model.evaluate(ROWS)["loss"] < before
        (own,) = model.predict([{"query": "abc", "documents": texts}])
        model.save(tmp_path / "saved")
    assert own == pytest.approx(
        CrossEncoder(str(tmp_path / "saved")).predict([("abc", text) for text in texts]), abs=1e-5
    )
    bare = Run(tmp_path / "saved", ROWS, "validation", source_prefix="")
    assert bare.rows[0]["input_ids"] == Run(folder, ROWS).rows[0]["input_ids"]
    (shown,) = Run(tmp_path / "saved", [{"query": "abc", "documents": texts}], "test").shown()
    assert shown["prediction"] == pytest.approx(own, abs=1e-5) and shown["ranking"] == np.argsort(own)[::-1].tolist()


def test_the_planner_sees_a_row_as_its_pairs(folder):
    run = Run(folder, [{"query": "q", "pos": ["aa"], "neg": ["b", "ccc"]}])
    size = run.rows[0]["source_size"], 0
    assert [run.task.encoder.parts_of(size, is_packed) for is_packed in (True, False)] == [[(6, 0)] * 3, [(7, 0)] * 3]
