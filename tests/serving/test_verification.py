"""The parts of a verified export that need no server."""

import pytest
from transformers import GenerationConfig

from ds_toolkit.errors import UserError
from ds_toolkit.serving.modelfile import go_template, modelfile
from ds_toolkit.serving.questions import Question
from ds_toolkit.serving.verification import Case, Expected, ExportMismatchError, agreement, require_same_prompt
from ds_toolkit.tasks.parts.generated import Generated
from tests.support import tiny
from tests.support.ranks import toolkit


def test_the_first_difference_of_a_prompt_is_named():
    tokenizer = tiny.tokenizer()
    ours, theirs = (tokenizer(text, add_special_tokens=False)["input_ids"] for text in ("ab cd", "ab xd"))
    case = Case("rows.csv, line 2", Question([]), ours)
    require_same_prompt("Ollama", case, ours, tokenizer)
    with pytest.raises(
        ExportMismatchError, match=r"another chat template.*line 2, from token 3 on, it has \['x', 'd'\]"
    ):
        require_same_prompt("Ollama", case, theirs, tokenizer)


def test_next_tokens_are_counted_up_to_each_first_difference():
    cases, own = [Case(f"row {number}", Question([]), []) for number in (1, 2)], Generated("abc", "stop")
    found = agreement(Expected(tiny.tokenizer(), cases, 0, [], [own, own]), [own, Generated("axc", "stop")])
    # Three tokens and the end of the first answer, and then one right and one wrong token.
    assert (found["whole_answers"], found["next_tokens"]) == (1 / 2, 5 / 6)
    assert found["differences"] == [{"row": "row 2", "model": "abc", "server": "axc"}]


def test_a_system_prompt_stays_text_in_the_modelfile():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = '{{ \'""" \\nPARAMETER x\' }}{% for m in messages %}{{ m.content }};{% endfor %}'
    text = modelfile("model.gguf", go_template(tokenizer, ""), ["</s>"], GenerationConfig())
    assert text.count('"""') == 2
    assert [line.split()[0] for line in text.splitlines()] == ["FROM", "TEMPLATE", *["PARAMETER"] * 3]


def test_a_template_that_numbers_its_turns_is_refused_for_ollama():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} {{ loop.index }}{% endfor %}"
    with pytest.raises(UserError, match="--format gguf"):
        go_template(tokenizer, "")


@pytest.mark.slow
def test_mistakes_are_named(model_folder, tmp_path):
    model, output = model_folder("llama"), tmp_path / "out"
    result = toolkit("export", model, format="ollama", output_dir=output, environment={"PATH": ""})
    result.refused("needs convert_hf_to_gguf.py", "git clone")
    toolkit("export", model, quantization="q8_0", output_dir=output).refused("is for --format gguf")
    toolkit("evaluate", model_name_or_path=model, server="localhost:8000").refused("an address such as")
    toolkit("evaluate", model_name_or_path=model, server="http://localhost", bf16=True).refused("--bf16 is for a model")
    assert not output.exists()
