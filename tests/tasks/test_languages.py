"""What a run takes from a language's code, and from the model's entries for tasks."""

import pytest

from ds_toolkit.metrics.text import text_scores
from ds_toolkit.utils import notices
from tests.support import tiny
from tests.support.tasks import task_for


@pytest.mark.parametrize(
    ("language", "has_spaces"),
    [*((code, False) for code in ("ja", "ja_XX", "jpn_Jpan", "zh-CN", "zho_Hans")), ("jav_Latn", True), (None, False)],
)
def test_bleu_counts_characters_only_where_words_have_no_spaces(language, has_spaces):
    text = "".join(map(chr, range(0x4E00, 0x4E08)))
    assert (text_scores([text[:-1]], [text], language)["bleu"] == 0) == has_spaces


@pytest.mark.parametrize(
    ("kind", "name", "prefix", "phrase"),
    [
        ("t5", "summarization", "summarize: ", "prefix for summarization"),
        ("t5", "sumarization", "", "gives no prefix. Did you mean summarization?"),
        ("llama", "summarization", "", "does nothing in causal_lm"),
    ],
)
def test_task_params_give_a_prefix_or_a_notice(kind, name, prefix, phrase):
    model = tiny.model(kind)
    model.config.task_specific_params = {"summarization": {"prefix": "summarize: "}}
    with notices.held() as said:
        assert task_for(model, task_params=name).settings.source_prefix == prefix
    assert phrase in " ".join(said)
