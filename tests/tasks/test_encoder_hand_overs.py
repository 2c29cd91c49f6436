"""From a user's rows to a classifier or an embedding model, and from its folder to the libraries that serve it."""

import json
import math
from dataclasses import replace

import datasets
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from transformers import AutoModel, AutoTokenizer
from transformers import AutoModelForSequenceClassification as Classifier

from ds_toolkit import Model
from ds_toolkit.checkpoints.released_defaults import released_defaults
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.labels import MULTIPLE, REGRESSION, SINGLE, survey
from ds_toolkit.data.sources.readers import dataset_source, file_source
from ds_toolkit.data.tensors import columns_of_records
from ds_toolkit.errors import UserError
from ds_toolkit.models.source import open_model
from tests.support import tiny
from tests.support.encoders import in_batch_loss, listed_rows, text_rows
from tests.support.in_process import Run
from tests.support.ranks import read_json, read_lines, toolkit, write_lines

CPU = torch.device("cpu")
# With outer spaces, capitals, an accent apart from its letter, and more tokens than the model has positions.
TEXTS = [" spaces around ", "Ab\n", "e\u0301", "long " * 40]
PAIRS = [{"query": first, "positive": second} for first, second in zip(TEXTS, TEXTS[::-1], strict=True)]
JUDGED = text_rows("query", "passage", count=6, label=[1, 0, 0])


def assert_same(found, expected):
    torch.testing.assert_close(torch.as_tensor(found), torch.as_tensor(expected), atol=2e-5, rtol=1e-4)


def sentence_model(folder, encoder=(), pooling=(), **options):
    layers = [modules.Transformer(str(folder), **dict(encoder)), modules.Pooling(32, "mean", **dict(pooling))]
    return SentenceTransformer(modules=layers, **options)


@pytest.fixture
def classifier(model_folder, tmp_path):
    def make(*names, folder="classifier", **options):
        torch.manual_seed(0)
        options |= {"id2label": dict(enumerate(names))} if names else {}
        Classifier.from_pretrained(model_folder("bert"), **options).save_pretrained(tmp_path / folder)
        AutoTokenizer.from_pretrained(model_folder("bert")).save_pretrained(tmp_path / folder)
        return tmp_path / folder

    return make


def class_labelled(labels, feature):
    features = datasets.Features({"text": datasets.Value("string"), "label": feature})
    return datasets.Dataset.from_dict(
        {"text": ["a" * (1 + at) for at in range(len(labels))], "label": labels}, features
    )


def as_parquet(rows, folder):
    rows.to_parquet(folder / "rows.parquet")
    return file_source(str(folder / "rows.parquet"), "--train_file")


SEARCH = {"prompts": {"query": "q: ", "document": "doc: ", "other": "o: "}, "default_prompt_name": "other"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        SEARCH,
        SEARCH | {"pooling": {"include_prompt": False}, "truncate_dim": 8},
        SEARCH | {"encoder": {"do_lower_case": True, "max_seq_length": 20}},
        SEARCH | {"encoder": {"processor_kwargs": {"chat_template": tiny.TEMPLATE}}},
    ],
    ids=["plain", "prompts", "unpooled prompts", "lower case", "chat template"],
)
def test_a_run_embeds_as_the_library_does(options, model_folder, tmp_path):
    sentence_model(model_folder("bert"), **options).save(str(tmp_path), create_model_card=False)
    model = SentenceTransformer(str(tmp_path))
    for split in ("train", "test"):
        found = Run(tmp_path, PAIRS, split).embeddings()
        assert_same(found[::2], model.encode_query(TEXTS))
        assert_same(found[1::2], model.encode_document(TEXTS[::-1]))
    assert_same(Run(tmp_path, [{"text": text} for text in TEXTS], "test").embeddings(), model.encode(TEXTS))
    alike = Run(tmp_path, [{"sentence1": text, "sentence2": text} for text in TEXTS], "test").embeddings()
    assert_same(alike[1::2], model.encode(TEXTS))


@pytest.mark.parametrize("start", ["plain", "prompted"])
def test_the_saved_folder_embeds_with_the_prefix_and_length_of_its_run(start, model_folder, tmp_path):
    folder = model_folder("bert")
    network = AutoModel.from_pretrained(folder) if start == "plain" else sentence_model(folder, **SEARCH)
    with Model(network, source_prefix="query: ", max_length=24, verbose=False) as model:
        model.fit(PAIRS)
        own = model.predict(TEXTS)
        model.save(tmp_path)
    saved = SentenceTransformer(str(tmp_path))
    for encode in (saved.encode, saved.encode_query, saved.encode_document):
        assert_same(encode(TEXTS), own)
    assert_same(saved.encode(["query: " + text for text in TEXTS], prompt=""), own)
    assert_same(Run(tmp_path, [{"text": text} for text in TEXTS], "test").embeddings(), own)
    bare = Run(tmp_path, [{"text": text} for text in TEXTS], "test", source_prefix="")
    assert_same(bare.embeddings(), saved.encode(TEXTS, prompt=""))


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize(("kind", "lora_rank"), [("bert", 0), ("gpt2", 4)])
def test_the_command_saves_and_exports_its_prompts(kind, lora_rank, model_folder, tmp_path):
    values = {
        "train_file": write_lines(tmp_path / "rows.jsonl", PAIRS),
        "source_prefix": "query: ",
        "task": "embedding",
    }
    values |= {
        "test_file": write_lines(tmp_path / "test.jsonl", [{"text": text} for text in TEXTS]),
        "do_predict": True,
    }
    values |= {"model_name_or_path": model_folder(kind), "lora_rank": lora_rank, "max_steps": 2}
    toolkit("train", output_dir=tmp_path / "out", **values).succeeded()
    toolkit("export", tmp_path / "out", output_dir=tmp_path / "exported").succeeded()
    own = [line["prediction"] for line in read_lines(tmp_path / "out" / "predictions.jsonl")]
    for name in ("out", "exported"):
        assert_same(SentenceTransformer(str(tmp_path / name)).encode(TEXTS), own)


def test_a_classifier_hands_on_its_prefix_columns_and_length(classifier, tmp_path):
    rows = [
        {"body": text, "text": "decoy", "kinds": "ab"[at % 2] + ";c", "label": "x"} for at, text in enumerate(TEXTS)
    ]
    flags = {"source_prefix": "rate: ", "label_separator": ";", "max_length": 16, "verbose": False}
    with Model(
        Classifier.from_pretrained(classifier(num_labels=3)), inputs=["body"], targets="kinds", **flags
    ) as model:
        model.fit(rows)
        own = model.evaluate(rows)
        model.save(tmp_path / "saved")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "saved")
    tokens = tokenizer(["rate: " + text for text in TEXTS], truncation=True)["input_ids"]
    assert max(map(len, tokens)) == 16
    for split in ("train", "validation"):
        run = Run(tmp_path / "saved", rows, split)
        assert [row["input_ids"] for row in run.rows] == tokens and run.labels == [[0, 2], [1, 2]] * 2
    with Model(Classifier.from_pretrained(tmp_path / "saved"), verbose=False) as model:
        assert model.evaluate(rows) == pytest.approx(own)
    replaced = Run(tmp_path / "saved", rows, source_prefix="", text_columns=["text"])
    assert replaced.rows[0]["input_ids"] == tokenizer("decoy")["input_ids"]


def test_a_reranker_keeps_its_head_and_ranks_as_the_run_does(classifier, tmp_path):
    folder = classifier(num_labels=1)
    inputs = AutoTokenizer.from_pretrained(folder)(
        *([row[name] for row in JUDGED] for name in ("query", "passage")), padding=True, return_tensors="pt"
    )
    logits = Classifier.from_pretrained(folder)(**inputs).logits[:, 0]
    loss = binary_cross_entropy_with_logits(logits, torch.tensor([float(row["label"]) for row in JUDGED])).item()
    run = Run(folder, JUDGED, task="classification")
    assert "replaced" not in run.said and run.loss() == pytest.approx(loss, rel=1e-4)
    assert Run(folder, JUDGED, "validation", task="classification").scores()["loss"] == pytest.approx(loss, rel=1e-4)

    with Model(
        Classifier.from_pretrained(folder), task="classification", source_prefix="find: ", verbose=False
    ) as model:
        model.fit(JUDGED, learning_rate=1e-3)
        model.save(tmp_path / "saved")
    passages = [row["passage"] for row in JUDGED]
    test = Run(tmp_path / "saved", [{"query": "abc", "passage": passage} for passage in passages], "test")
    own = [test.task.predictor.present(each)["probabilities"]["1"] for each in test.predictions()]
    ranked = CrossEncoder(str(tmp_path / "saved")).rank("abc", passages)
    assert {each["corpus_id"]: each["score"] for each in ranked} == pytest.approx(dict(enumerate(own)), abs=1e-5)


def test_a_cross_encoder_brings_its_prompt_and_activation(classifier, tmp_path):
    options = {"prompts": {"ask": "find: "}, "default_prompt_name": "ask", "activation_fn": torch.nn.Tanh()}
    model = CrossEncoder(str(classifier(num_labels=1)), **options)
    model.save_pretrained(str(tmp_path / "stored"), create_model_card=False)
    run = Run(tmp_path / "stored", JUDGED)
    expected = model.predict([(row["query"], row["passage"]) for row in JUDGED])
    assert_same([run.task.predictor.present(each)["prediction"] for each in run.predictions()], expected)
    assert run.task.source.config.sentence_transformers["activation_fn"].endswith("Tanh")


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_published_reranker_is_trained_on(tmp_path):
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    passages = ["Berlin has 3.5 million inhabitants.", "Cats sleep a lot.", "Berlin is known for its museums."]
    rows = [{"query": query, "passage": passage, "label": int(not at)} for at, passage in enumerate(passages)]
    file = write_lines(tmp_path / "rows.jsonl", rows)
    values = {"train_file": file, "test_file": file, "do_predict": True, "max_steps": 2, "save_strategy": "no"}
    result = toolkit("train", model_name_or_path=name, output_dir=tmp_path / "out", **values).succeeded()
    assert "replaced" not in result.out and read_json(tmp_path / "out" / "eval_results.json")["test_map"] == 1
    own = [line["prediction"] for line in read_lines(tmp_path / "out" / "predictions.jsonl")]
    ranked = CrossEncoder(str(tmp_path / "out")).rank(query, passages)
    assert {each["corpus_id"]: each["score"] for each in ranked} == pytest.approx(dict(enumerate(own)), rel=1e-5)


@pytest.mark.parametrize(
    ("head", "targets", "flags", "problem", "names", "is_replaced"),
    [
        ({}, {"label": [True, False]}, {}, SINGLE, ("False", "True"), False),
        ({}, {"label": ["entailment", "not_entailment"]}, {}, SINGLE, ("not_entailment", "entailment"), False),
        ({}, {"score": [0.0, 1.0]}, {}, SINGLE, ("0", "1"), False),
        ({}, {"label": [0, 1, 2, 3]}, {}, REGRESSION, (), False),
        ({"problem_type": REGRESSION}, {"label": [0, 1]}, {}, REGRESSION, (), False),
        ({}, {"label": ["cat", "dog"]}, {}, SINGLE, ("cat", "dog"), True),
        ({}, {"label": [0, 1]}, {"problem_type": SINGLE}, SINGLE, ("0", "1"), True),
    ],
)
def test_one_logit_is_kept_where_it_suits_the_rows(head, targets, flags, problem, names, is_replaced, classifier):
    run = Run(classifier(num_labels=1, **head), text_rows("text", count=4, **targets), **flags)
    assert (run.task.encoder.space.problem, run.task.encoder.space.names) == (problem, names)
    assert run.task.source.config.num_labels == 1 + is_replaced
    assert run.task.source.replaces_head == ("so it is replaced" in run.said) == is_replaced


def test_a_softmax_classifier_is_kept_or_replaced_with_a_notice(model_folder, tmp_path):
    sentence_model(model_folder("bert")).save(str(tmp_path), create_model_card=False)
    (tmp_path / "softmax_head.json").write_text(json.dumps(["yes", "no", "maybe"]))
    kept = Run(tmp_path, text_rows("premise", "hypothesis", count=2, label=["No", "yes"]))
    assert kept.task.source.sentence.classes == ("yes", "no", "maybe") and kept.labels == [[1], [0]] and not kept.said
    assert "is replaced" in Run(tmp_path, text_rows("premise", "hypothesis", count=2, label=["a", "b"])).said
    assert "is dropped" in Run(tmp_path, PAIRS).said


def test_labels_that_differ_in_case_are_one_class(model_folder, classifier):
    labels = ["positive", "Positive", "NEGATIVE", "negative"]
    rows = text_rows("text", count=4, label=labels)
    for order in (1, -1):
        run = Run(model_folder("bert"), rows[::order])
        assert run.task.encoder.space.names == ("negative", "positive") and run.labels == [[1], [1], [0], [0]][::order]
        assert "negative = NEGATIVE" in run.said
    assert survey([["a", "B"], ["A"]], None, None, "").names == ("B", "a")

    by_model = Run(classifier("positive", "Positive", "negative"), rows)
    assert by_model.labels == [[0], [1], [2], [2]] and not by_model.task.source.replaces_head
    by_file = Run(
        model_folder("bert"), dataset_source("rows", class_labelled([0, 1, 2, 3], datasets.ClassLabel(names=labels)))
    )
    assert by_file.task.encoder.space.names == tuple(labels)
    assert by_file.labels == [[0], [1], [2], [3]] and not by_file.said


@pytest.mark.parametrize("storage", ["parquet", "arrow"])
def test_class_names_are_read(storage, classifier, model_folder, tmp_path):
    def stored(labels, feature):
        if storage == "parquet":
            return as_parquet(class_labelled(labels, feature), tmp_path)
        class_labelled(labels, feature).save_to_disk(folder := tmp_path / f"saved-{len(labels)}")
        return file_source(str(folder), "--train_file")

    names = datasets.ClassLabel(names=["positive", "negative"])
    rows = stored([0, 1, 1], names)
    for split in ("train", "validation"):
        assert Run(classifier("NEGATIVE", "POSITIVE"), rows, split).labels == [[1], [0], [0]]
        # These heads know their classes only by the file's numbers.
        assert Run(classifier(num_labels=2), rows, split).labels == [[0], [1], [1]]
        assert Run(classifier("0", "1"), rows, split).labels == [[0], [1], [1]]
    assert Run(model_folder("bert"), rows).task.source.config.id2label == {0: "positive", 1: "negative"}
    assert Run(classifier(num_labels=1), rows).labels == [[1], [0], [0]]
    # A plain module's loss takes numbers.
    assert columns_of_records(rows)["label"].tolist() == [0, 1, 1]

    lists = stored([[0], [], [0, 1], [1]], datasets.List(names))
    run = Run(classifier("negative", "positive", problem_type=MULTIPLE), lists)
    assert run.labels == [[1], [], [0, 1], [0]] and not run.task.source.replaces_head


def test_two_named_classes_score_an_embedding_model(model_folder, tmp_path):
    # So many rows that their survey comes from the cache.
    rows = datasets.Dataset.from_list(text_rows("question1", "question2", count=1002, label=[0, 1]))
    rows = rows.cast_column("label", datasets.ClassLabel(names=["duplicate", "not_duplicate"]))
    run = Run(model_folder("bert"), as_parquet(rows, tmp_path), "validation", task="embedding")
    assert [row["score"] for row in run.rows] == [1, 0] * 501


def test_an_unnamed_head_keeps_its_order(classifier):
    run = Run(classifier(num_labels=11), text_rows("text", count=11, label=[f"LABEL_{at}" for at in range(11)]))
    assert run.labels == [[at] for at in range(11)]


def test_a_copy_of_a_positive_is_no_negative(model_folder):
    rows = [{"query": f"question {at}", "positive": "ab"[at % 2] * 9} for at in range(6)]
    run = Run(model_folder("bert"), rows, similarity_scale=0.0)
    # At this scale all candidates tie: the row's own answer, and three copies of the other.
    assert run.loss() == pytest.approx(math.log(4))
    assert Run(model_folder("bert"), rows[::2]).loss() == 0
    assert Run(model_folder("bert"), [{"query": "q", "positive": answer} for answer in "abc"]).loss() == 0


def test_pairs_that_do_not_match_are_not_learnt_as_matches(model_folder):
    with pytest.raises(UserError, match="some have the label '0'"):
        Run(model_folder("bert"), JUDGED, embedding_loss="in_batch")


def test_the_loss_of_an_evaluation_does_not_depend_on_the_devices(model_folder):
    rows = [{"query": f"q{at}", "positive": f"p{at}"} for at in range(64)]
    run = Run(model_folder("bert"), rows, "validation", task="embedding")
    run.task.predictor.objective = replace(run.task.objective, scale=0.0)
    for default in (8, 16):
        run.task.encoder.settings = replace(run.task.settings, global_batch_size=default)
        assert run.scores()["loss"] == pytest.approx(math.log(32))


def test_lists_of_positives_and_negatives(model_folder, tmp_path):
    folder, rows = model_folder("bert"), listed_rows()
    model = sentence_model(folder)

    def embed(text):
        return model.encode(text, convert_to_tensor=True)

    run, loss = Run(folder, rows), in_batch_loss(embed, rows).item()
    assert len(run.rows) == len(rows) and run.loss() == pytest.approx(loss, rel=1e-4)
    hits = []
    for row in rows:
        matches = [row["query"], *(text for other in rows if other["query"] == row["query"] for text in other["pos"])]
        if negatives := [text for text in row["neg"] if text not in matches]:
            nearest = model.similarity(embed(row["query"]), embed(row["pos"] + negatives)).argmax()
            hits.append(int(nearest) < len(row["pos"]))
    expected = {"loss": loss, "accuracy": sum(hits) / len(hits), "accuracy_rows": len(hits)}
    assert run.scores() == pytest.approx(expected, rel=1e-4)

    (tmp_path / "rows.tsv").write_text(
        "query\tpos\tneg\n" + "".join("{query}\t{pos}\t{neg}\n".format(**r) for r in rows)
    )
    assert Run(folder, file_source(str(tmp_path / "rows.tsv"), "--train_file")).table.digest() == run.table.digest()
    with pytest.raises(UserError, match="'pos' is an empty list"):
        Run(folder, [*rows, {"query": "q", "pos": [], "neg": ["a"]}])


@pytest.mark.parametrize("task", ["classification", "embedding"])
@pytest.mark.parametrize(
    ("kind", "changes", "length"),
    [("llama", {"max_position_embeddings": 4096}, 3000), ("bloom", {}, 3000), ("roberta", {}, 126), ("bert", {}, 128)],
)
def test_a_text_is_cut_only_as_at_inference(task, kind, changes, length, model_folder):
    rows = [{"sentence1": "a" * 3000, "sentence2": "b", "label": label} for label in "xy"]
    rows = rows if task == "embedding" else [{"text": row["sentence1"], "label": row["label"]} for row in rows]
    run = Run(model_folder(kind, **changes), rows, task=task)
    assert [(row["source_size"], row["tokens_cut"]) for row in run.rows] == [
        (length, (3002 - length) * (length < 3000))
    ] * 2
    assert len(run.task.encoder.tokenizer("a" * 3000, truncation=True)["input_ids"]) == length


def test_tokenised_rows_keep_their_closing_token(model_folder):
    rows = [{"input_ids": [tiny.START, 5, 6, 7, tiny.END], "label": label} for label in "xy"]
    assert Run(model_folder("bert"), rows, max_length=4).rows[0]["input_ids"] == [tiny.START, 5, 6, tiny.END]


def test_a_resumed_run_keeps_the_classes_of_its_checkpoint(classifier, model_folder, tmp_path):
    """The checkpoints' configs are those that ed0f5b4 wrote for these rows."""

    def resumed(folder, rows, *names):
        return Run(
            folder, rows, resumed=classifier(*names, folder="checkpoint", problem_type=SINGLE), task="classification"
        )

    base, labels = model_folder("bert"), ["positive", "Positive", "NEGATIVE", "negative"]
    assert resumed(base, text_rows("text", count=4, label=labels), *sorted(labels)).labels == [[3], [1], [0], [2]]
    rows = class_labelled([0, 1], datasets.ClassLabel(names=["positive", "negative"]))
    assert resumed(base, dataset_source("rows", rows), "negative", "positive").labels == [[1], [0]]
    assert resumed(base, as_parquet(rows, tmp_path), "0", "1").labels == [[0], [1]]

    run = resumed(classifier(num_labels=1), JUDGED, "0", "1")
    logits = torch.stack([*map(torch.from_numpy, run.predictions())])
    assert logits.shape == (6, 2)
    assert run.loss() == pytest.approx(cross_entropy(logits, torch.tensor([1, 0, 0] * 2)).item(), rel=1e-4)


@pytest.mark.parametrize(("kind", "length"), [("bloom", 512), ("bert", None)])
def test_the_releases_cut_at_512_where_a_model_has_no_positions(kind, length, model_folder):
    settings = Settings.of({"model_name_or_path": str(model_folder(kind))})
    assert released_defaults(settings, open_model(settings), "classification").get("max_length") == length


def test_a_resume_asks_before_it_corrects_the_negatives(model_folder, tmp_path):
    folder, shared = model_folder("bert"), [{"query": question, "positive": "answer"} for question in "abc"]
    # A release's checkpoint has the tokenizer as it came.
    AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"copy of a row's positive.*--allow_changes"):
        Run(folder, shared, resumed=tmp_path)
    allowed = Run(folder, shared, resumed=tmp_path, allow_changes=True)
    assert "with another loss" in allowed.said
    assert not Run(folder, [{"query": name, "positive": name * 2} for name in "abc"], resumed=tmp_path).said
    allowed.task.encoder.tokenizer.save_pretrained(tmp_path)
    assert not Run(folder, shared, resumed=tmp_path).said
