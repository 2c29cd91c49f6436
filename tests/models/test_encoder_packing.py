"""An encoder's packed rows give the logits and the gradient that the stock model gives each row alone."""

import pytest
import torch
import transformers

from ds_toolkit.ops.attention import encoder_packing, paired_packing
from ds_toolkit.ops.attention.encoder_packing import (
    cut_into_bands,
    encoder_packing_disabled_reason,
    pack_rows,
    position_ids,
)
from ds_toolkit.ops.attention.packing import enable_packing, rows_of
from tests.support import encoders, reference, tiny

SMALL = {
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48},
    "albert": {"embedding_size": 16},
    "electra": {"embedding_size": 16},
}


def classifier(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **encoders.KINDS["bert"] | SMALL.get(kind, {}), num_labels=3)
    return transformers.AutoModelForSequenceClassification.from_config(config, **options).eval()


def gradient(model, logits):
    weights = torch.linspace(-1, 1, logits.numel()).view_as(logits)
    return torch.cat([part.flatten() for part in torch.autograd.grad((logits * weights).sum(), [*model.parameters()])])


@pytest.mark.parametrize("bands", ["of one row", "of several rows"])
@pytest.mark.parametrize("kind", ["bert", "roberta", "xlm-roberta", "distilbert", "albert", "electra"])
def test_packed_rows_equal_rows_alone(kind, bands, monkeypatch):
    if bands == "of several rows":
        monkeypatch.setitem(paired_packing.BAND_FILL, "cpu", 0.8)
        monkeypatch.setitem(encoder_packing.BAND_COST, "cpu", 60)
    model = classifier(kind)
    rows = [torch.randint(10, 40, (length,)).tolist() for length in (5, 31, 1, 12, 31, 27, 2)]
    # RoBERTa gives no position to a padding token inside a text.
    rows[3][4] = rows[0][0] = tiny.PAD
    columns = {"input_ids": rows}
    if kind != "distilbert":
        columns["token_type_ids"] = [[int(at > len(row) // 2) for at in range(len(row))] for row in rows]
    singles = [{name: torch.tensor([column[at]]) for name, column in columns.items()} for at in range(len(rows))]
    expected = torch.cat([model(**inputs).logits for inputs in singles])

    assert encoder_packing_disabled_reason(model) is None and enable_packing(model) is None
    inputs, pack = pack_rows(columns)
    with rows_of(model, pack, set()):
        found = model(**inputs, position_ids=position_ids(model, inputs["input_ids"], pack)).logits
    assert inputs["input_ids"].numel() == sum(map(len, rows))
    assert reference.distance(found.detach(), expected.detach()) < 1e-5
    assert reference.distance(gradient(model, found), gradient(model, expected)) < reference.TOLERANCE


def test_other_classifiers_are_not_tried():
    assert "not an encoder with a table" in encoder_packing_disabled_reason(classifier("llama"))
    assert "eager attention" in encoder_packing_disabled_reason(classifier("bert", attn_implementation="eager"))


def test_a_gpu_gets_a_further_band_only_where_it_saves_much_padding():
    short = [*range(40, 8, -1)]
    assert cut_into_bands(short, "cpu") == [[length] for length in short]
    assert cut_into_bands(short, "cuda") == [short]
    assert cut_into_bands([512, 500, *short], "cuda") == [[512, 500], short]
