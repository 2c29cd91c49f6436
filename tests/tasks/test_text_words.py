"""ROUGE and BLEU in other scripts than the Latin one."""

import pytest
from rouge_score.rouge_scorer import RougeScorer

from ds_toolkit.metrics.text import text_scores


@pytest.mark.parametrize(
    "text",
    ["кошка сидит на новом ковре", "猫坐在新的垫子上", "猫がマットの上に座る", "बिल्ली चटाई पर बैठी है", "แมวนั่งบนเสื่อ"],
)
def test_a_right_answer_has_full_scores_in_any_script(text):
    scores = text_scores([text], [text], None)
    assert scores == pytest.approx(dict.fromkeys(scores, 100))


@pytest.mark.parametrize(
    ("prediction", "reference", "rouge1"),
    [("кошка спит", "кошка сидит", 50), ("猫坐着", "猫站着", 200 / 3), ("żółć", "łóż", 0), ("बिल्ली है", "बल्ला है", 50)],
)
def test_rouge_counts_whole_words(prediction, reference, rouge1):
    assert text_scores([prediction], [reference], None)["rouge1"] == pytest.approx(rouge1)


def test_english_is_scored_as_the_package_scores_it():
    prediction, reference = "The cats' well-known runner_up ran 3.5 km!", "A cat is running; well, it ran 3 km."
    expected = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True).score(reference, prediction)
    scores = text_scores([prediction], [reference], None)
    assert {name: scores[name] for name in expected} == {name: 100 * each.fmeasure for name, each in expected.items()}
