"""The reference is sentence-transformers itself: its model, and its losses on each step's whole batch."""

from contextlib import nullcontext

import pytest
import torch
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules

from ds_toolkit.distributed.world import World
from ds_toolkit.tasks.embedding.in_batch import CachedStep, Ranking, RowTexts
from tests.support import reference
from tests.support.encoders import in_batch_loss, listed_rows, text_rows
from tests.support.ranks import exhaustive, read_json, toolkit, write_lines


def distinct(rows):
    """The library's loss takes a copy of a positive for a negative, so it is the reference only without copies."""
    return [{name: f"{text}{at}{name[0]}" for name, text in row.items()} for at, row in enumerate(rows)]


CLASSES = ["contradiction", "entailment", "neutral"]
ROWS = {
    "softmax": text_rows("premise", "hypothesis", label=CLASSES),
    "cosine": text_rows("sentence1", "sentence2", score=[0.0, 5.0, 3.2, 1.5]),
    "pairs": distinct(text_rows("query", "positive")),
    "triplets": distinct(text_rows("anchor", "positive", "negative")),
    "lists": listed_rows(),
}


def stored_model(folder, target):
    """With every kind of layer that published ones have."""
    torch.manual_seed(1)
    layers = [modules.Transformer(str(folder)), modules.Pooling(32, "cls"), modules.Dense(32, 16), modules.Normalize()]
    SentenceTransformer(modules=layers).save(str(target), create_model_card=False)
    return target


def own_loss(model, kind):
    if kind == "softmax":
        torch.manual_seed(42)
        return losses.SoftmaxLoss(model, model.get_embedding_dimension(), len(CLASSES))
    return (losses.CosineSimilarityLoss if kind == "cosine" else losses.MultipleNegativesRankingLoss)(model)


def step_loss(loss, rows):
    if "pos" in rows[0]:
        return in_batch_loss(lambda text: loss.model(loss.model.preprocess([text]))["sentence_embedding"][0], rows)
    columns = [[row[name] for row in rows] for name in rows[0] if name not in ("label", "score")]
    targets = [CLASSES.index(row["label"]) if "label" in row else row.get("score", 0) / 5 for row in rows]
    return loss([loss.model.preprocess(texts) for texts in columns], torch.tensor(targets))


def body(model):
    return torch.cat([each.detach().flatten() for name, each in model.named_parameters() if "pooler" not in name])


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "ddp 2 pairs plain",
        "zero2 2 cosine stored",
        "zero3 2 softmax plain",
        "zero3 3 lists stored",
        *map(exhaustive, ("zero3 3 triplets stored", "single 1 lists plain", "ddp 2 lists plain")),
        *map(exhaustive, ("zero1 2 lists plain", "zero2 3 lists plain")),
        *map(
            exhaustive, ("single 1 triplets plain", "ddp 3 softmax plain", "ddp 2 cosine plain", "zero1 2 pairs stored")
        ),
        *map(exhaustive, ("zero2 2 softmax plain", "zero2 3 pairs plain", "zero3 2 cosine plain")),
        *map(exhaustive, ("zero3-offload 2 pairs plain", "zero3 2 triplets plain compile")),
    ],
)
def test_embeddings_equal_one_process_of_sentence_transformers(case, model_folder, tmp_path):
    strategy, ranks, kind, start, *options = case.split()
    folder, rows, output = model_folder("bert"), ROWS[kind], tmp_path / "out"
    folder = stored_model(folder, tmp_path / "stored") if start == "stored" else folder
    values = reference.RECIPE | {"model_name_or_path": folder, "output_dir": output, "task": "embedding"}
    values |= {"train_file": write_lines(tmp_path / "rows.jsonl", rows), "strategy": strategy}
    values["validation_file"] = write_lines(tmp_path / "scored.jsonl", ROWS["cosine"])
    values["torch_compile"] = "compile" in options
    # A last step of one pair would have no negatives, and so no gradient.
    rows = rows[:22] if kind == "pairs" else rows
    assert toolkit("train", ranks=int(ranks), max_train_samples=len(rows), **values).succeeded().err == ""

    model = SentenceTransformer(str(folder))
    loss, before = own_loss(model, kind), body(model)
    reference.assert_same_log(output, reference.train(loss, rows, loss=lambda step: step_loss(loss, step)))
    saved = SentenceTransformer(str(output))
    assert [type(layer) for layer in saved] == [type(layer) for layer in model]
    assert reference.distance(body(saved), body(model)) < min(
        reference.TOLERANCE, reference.distance(before, body(model)) / 3
    )
    first, second, scores = zip(*(row.values() for row in ROWS["cosine"]), strict=True)
    cosines = saved.similarity_pairwise(saved.encode(list(first)), saved.encode(list(second)))
    assert read_json(output / "eval_results.json")["eval_spearman"] == pytest.approx(
        spearmanr(cosines, scores)[0], abs=5e-3
    )


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_run_resumes_and_its_result_trains_on(lora_rank, model_folder, tmp_path):
    folder = stored_model(model_folder("bert"), tmp_path / "stored")
    values = reference.RECIPE | {"train_file": write_lines(tmp_path / "rows.jsonl", ROWS["softmax"])}
    run = values | {"model_name_or_path": folder, "save_strategy": "epoch", "lora_rank": lora_rank}
    toolkit("train", output_dir=tmp_path / "a", **run).succeeded()
    run["resume_from_checkpoint"] = tmp_path / "a" / "checkpoint-3"
    toolkit("train", ranks=2, strategy="zero3", output_dir=tmp_path / "b", **run).succeeded()
    toolkit("export", tmp_path / "b" / "checkpoint-6", output_dir=tmp_path / "c").succeeded()
    texts = [row["premise"] for row in ROWS["softmax"]]
    start, *ends = (
        SentenceTransformer(str(tmp_path / name)).encode(texts, convert_to_tensor=True) for name in ("stored", *"abc")
    )
    assert all(reference.distance(end, ends[0]) < 1e-3 < reference.distance(start, end) for end in ends)

    # With its softmax head, the next run starts at the loss that this one has reached.
    values |= {"validation_file": values["train_file"], "max_steps": 1, "global_batch_size": 23}
    toolkit("train", model_name_or_path=tmp_path / "c", output_dir=tmp_path / "d", eval_on_start=True, **values)
    assert read_json(tmp_path / "d" / "run.json")["evaluations"][0]["eval_accuracy"] > 0.5


def test_cached_gradients_replay_the_dropout():
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(6, 5), torch.randn(14, 6).split([6, 4, 4])

    def embed(number):
        return torch.nn.functional.dropout(layer(inputs[number]), 0.3)

    rows = [RowTexts((2 * at, 2 * at + 1), 1) for at in range(7)]
    step = CachedStep([rows[:3], rows[3:5], rows[5:]], World(torch.device("cpu")), 20.0)
    step.embed_later(embed, nullcontext())
    step.later = [each.detach() for each in step.later]
    total = sum(step.loss(embed, number) for number in range(3))
    whole = torch.cat([torch.manual_seed(seed) and embed(number) for number, seed in enumerate(step.seeds)])
    wanted = Ranking(rows).loss(whole, slice(None), 20.0)
    torch.testing.assert_close(total, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(each, layer.weight) for each in (total, wanted)))


@pytest.mark.slow
def test_stages_are_refused(model_folder, tmp_path):
    values = {"train_file": write_lines(tmp_path / "rows.jsonl", ROWS["pairs"]), "output_dir": tmp_path / "out"}
    result = toolkit("train", ranks=2, strategy="pipeline", model_name_or_path=model_folder("bert"), **values)
    result.refused("embedding", "--strategy zero3")
