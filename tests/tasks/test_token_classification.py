"""Token classification: its files, the alignment of tags with tokens, windows, scores, and transformers' pipeline."""

import json

import datasets
import pytest
import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer, pipeline

from ds_toolkit import Model
from ds_toolkit.data.records import Reading
from ds_toolkit.data.sources.readers import file_source, listed_source
from ds_toolkit.data.tags import entities_in
from ds_toolkit.errors import UserError
from ds_toolkit.tokenize.windows import windows_of, words_in
from tests.support import labelled
from tests.support.in_process import Run
from tests.support.labelled import TAGS

ROWS = labelled.tagged_rows(6)
WORDS = {"tokens": ["ab", "c", "in", "de", "#"], "ner_tags": ["B-PER", "I-PER", "O", "B-LOC", "O"]}
TEXT = "ab c in de #"


@pytest.fixture
def tagger(model_folder, tmp_path):
    def make(names=TAGS):
        torch.manual_seed(0)
        AutoModelForTokenClassification.from_pretrained(
            model_folder("bert"), id2label=dict(enumerate(names))
        ).save_pretrained(tmp_path / "tagger")
        AutoTokenizer.from_pretrained(model_folder("bert")).save_pretrained(tmp_path / "tagger")
        return tmp_path / "tagger"

    return make


def learnt(run):
    return [[run.task.encoder.tags.names[label] for label in labels if label >= 0] for labels in run.labels]


def test_the_loss_is_the_plain_one(tagger):
    folder = tagger()
    expected = labelled.tagging_loss(
        AutoModelForTokenClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder), ROWS
    )
    run = Run(folder, ROWS)
    assert not run.said and (run.loss(), run.scores()["loss"]) == pytest.approx((expected.item(),) * 2, rel=1e-5)


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        (WORDS | {"ner_tags": ["I-PER", "I-PER", "O", "I-LOC", "O"]}, {}),
        (WORDS | {"ner_tags": ["B-PER", "L-PER", "O", "U-LOC", "O"]}, {}),
        (WORDS | {"ner_tags": [3, 4, 0, 1, 0]}, {"tag_names": TAGS}),
        ({"Words": str(WORDS["tokens"]), "Tags": " ".join(WORDS["ner_tags"])}, {}),
        ({"w": WORDS["tokens"], "t": WORDS["ner_tags"]}, {"source_column": "w", "target_column": "t"}),
        ({"text": TEXT, "label": [[8, 10, "LOC"], [0, 5, "PER"]]}, {}),
        (
            {
                "text": TEXT,
                "spans": [
                    {"start": 0, "end": 4, "labels": ["PER"], "text": "ab c"},
                    {"start": 8, "end": 10, "label": "LOC"},
                ],
            },
            {},
        ),
    ],
)
def test_every_layout_gives_the_same_labels(row, flags, model_folder):
    run = Run(model_folder("bert"), [row], **flags)
    assert run.task.name == "token_classification" and not run.said
    assert learnt(run) == [[TAGS[label] for label in labelled.character_labels(WORDS)]]


@pytest.mark.parametrize(
    ("name", "line", "start"),
    [
        ("rows.conll", "{word} NN B-NP {tag}\n", "-DOCSTART- -X- -X- O\n\n"),
        ("rows.txt", "{word} {tag}\r\n", "\ufeff"),
        ("rows.tsv", "{word}\t{tag}\t\n", "word\ttag\n"),
        ("rows.iob2", "{number}\t{word}\t{tag}\n", "# sent_id = 1\n"),
    ],
)
def test_conll_files(name, line, start, tmp_path):
    sentence = "".join(
        line.format(number=at, word=word, tag=tag)
        for at, (word, tag) in enumerate(zip(*WORDS.values(), strict=True), 1)
    )
    (tmp_path / name).write_bytes(f"{start}{sentence}\n \n{sentence}".encode())
    assert [record.fields for record in file_source(str(tmp_path / name), "--train_file").read()] == [WORDS] * 2


@pytest.mark.parametrize("indent", [None, 2])
def test_a_file_of_one_sentence_is_not_a_table_of_words(indent, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(WORDS, indent=indent))
    assert [record.fields for record in file_source(str(tmp_path / "rows.json"), "--train_file").read()] == [WORDS]


def test_a_conll_line_without_its_tag_is_named(tmp_path):
    (tmp_path / "rows.conll").write_text("a O\nb B-PER\n\nc O\nd\n")
    with pytest.raises(UserError, match="line 5: it has 1 column, and most lines have 2"):
        list(file_source(str(tmp_path / "rows.conll"), "--train_file").read())


def test_class_names_come_from_the_files_metadata(model_folder, tmp_path):
    names = ["O", "B-PER", "I-PER", "B-ORG", "I-ORG", "B-LOC", "I-LOC"]
    features = datasets.Features(
        tokens=datasets.List(datasets.Value("string")), ner_tags=datasets.List(datasets.ClassLabel(names=names))
    )
    datasets.Dataset.from_list([WORDS | {"ner_tags": [1, 2, 0, 5, 0]}], features).to_parquet(tmp_path / "rows.parquet")
    run = Run(model_folder("bert"), file_source(str(tmp_path / "rows.parquet"), "--train_file"))
    assert run.task.source.config.id2label == dict(enumerate(names))
    assert run.task.encoder.target_of(run.rows[0]) == WORDS["ner_tags"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (WORDS | {"ner_tags": ["O", "B-PER"]}, "rows, row 2: it has 5 words and 2 tags"),
        (WORDS | {"ner_tags": [3, 4, 0, 1, 0]}, "row 2: it has the tag 3, and the file does not say"),
        ({"text": TEXT, "entities": [[0, 99, "PER"]]}, "row 2: the span 0 to 99"),
        ({"text": TEXT, "entities": [[0, 4, "PER"], [3, 7, "LOC"]]}, "row 2: the entities 'ab c' and 'c in' overlap"),
        (
            {"text": TEXT, "entities": [{"start": 0, "end": 1, "label": "PER", "text": "ab"}]},
            "row 2: .* is 'a', and not 'ab'",
        ),
    ],
)
def test_bad_rows_get_one_message(row, message, model_folder):
    good = WORDS if "tokens" in row else {"text": TEXT, "entities": [[0, 4, "PER"]]}
    with pytest.raises(UserError, match=message):
        Run(model_folder("bert"), [good, row, good])
    assert (
        len(Run(model_folder("bert"), listed_source("rows", [good, row, good], Reading(skips_bad_rows=True))).rows) == 2
    )


@pytest.mark.parametrize(
    ("names", "expected", "is_replaced"),
    [
        (["O", "B-MISC", *TAGS[:0:-1]], ["O", "B-MISC", *TAGS[:0:-1]], False),
        ([f"LABEL_{at}" for at in range(5)], TAGS, False),
        (["O", "B-PER", "I-PER"], TAGS, True),
    ],
)
def test_a_head_is_kept_if_it_knows_the_types(names, expected, is_replaced, tagger):
    run = Run(tagger(names), [WORDS])
    assert [*run.task.source.config.id2label.values()] == expected
    assert run.task.source.replaces_head == ("replaced" in run.said) == is_replaced
    assert run.loss() > 0


def test_rows_with_a_class_of_the_whole_text_stay_classification(model_folder, tagger):
    rows = [{"text": TEXT, "label": label, "entities": [[0, 4, "PER"]]} for label in "ab"]
    assert Run(model_folder("bert"), rows).task.name == "classification"
    assert Run(tagger(), [{"text": TEXT, "label": label} for label in "ab"]).loss() > 0


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-A I-A B-A I-B O I-B", [(0, 2, "A"), (2, 3, "A"), (3, 4, "B"), (5, 6, "B")]),
        ("B-A E-A I-A S-A U-B", [(0, 2, "A"), (2, 3, "A"), (3, 4, "A"), (4, 5, "B")]),
        ("A A O A", [(0, 2, "A"), (3, 4, "A")]),
        ("NOUN NOUN", [(0, 1, "NOUN"), (1, 2, "NOUN")]),
    ],
)
def test_entities_are_read_from_tags(tags, expected):
    assert entities_in(tags.split(), joins_plain="O" in tags.split()) == expected


def test_words_end_at_punctuation_and_at_each_token_of_a_script_without_spaces():
    text = "Paris, 北京"
    assert words_in(text, [(0, 3), (3, 5), (5, 6), (6, 7), (7, 8), (7, 8), (8, 9)]) == [(0, 5), (5, 6), (7, 8), (8, 9)]


@pytest.mark.parametrize("overlap", [0, 1, 5])
def test_windows_label_each_token_once(overlap):
    for length in range(1, 40):
        windows = windows_of(length, 10, overlap)
        assert [token for _, own in windows for token in own] == [*range(length)]
        assert all(len(window) <= 10 and set(own) <= set(window) for window, own in windows)
        assert len(windows) == 1 or length > 10


def test_a_long_text_is_read_whole(tagger):
    rows = labelled.tagged_rows(2, lengths=(60,))
    run = Run(tagger(), rows, max_length=32, per_device_eval_batch_size=2)
    assert learnt(run) == [[TAGS[label] for label in labelled.character_labels(row)] for row in rows]
    assert max(run.rows[0]["branches"]) == 32 and not run.said
    assert run.loss() == pytest.approx(run.scores()["loss"], rel=1e-5)
    assert [len(each["prediction"]) for each in run.shown()] == [len(row["tokens"]) for row in rows]


def test_scores_count_whole_entities(tagger):
    folder = tagger()
    run = Run(folder, ROWS, "validation")
    found, true = (
        {(at, *entity) for at, tags in enumerate(each) for entity in entities_in(tags, True)}
        for each in ([shown["prediction"] for shown in run.shown()], [row["ner_tags"] for row in ROWS])
    )
    scores, hits = run.scores(), len(found & true)
    assert hits and (scores["precision"], scores["recall"]) == pytest.approx((hits / len(found), hits / len(true)))
    assert scores["f1"] == pytest.approx(2 / (1 / scores["precision"] + 1 / scores["recall"]))


def test_a_trained_model_works_in_the_pipeline(model_folder, tmp_path):
    with Model(str(model_folder("bert")), verbose=False) as model:
        model.fit([WORDS], epochs=30, learning_rate=1e-2)
        assert model.evaluate([WORDS])["f1"] == 1 and model.predict([{"tokens": WORDS["tokens"]}]) == [
            WORDS["ner_tags"]
        ]
        (own,) = model.predict([TEXT])
        model.save(tmp_path / "saved")
    theirs = pipeline("token-classification", str(tmp_path / "saved"), aggregation_strategy="simple")(TEXT)
    assert [(each["text"], each["label"]) for each in own] == [("ab c", "PER"), ("de", "LOC")]
    assert [(each["word"].strip(), each["entity_group"]) for each in theirs] == [("ab c", "PER"), ("de", "LOC")]
