"""The tokens are the user's text: seeded properties over tokenizers and templates, and the cases behind them."""

import random
import re

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ds_toolkit.data.examples import IGNORED, Chat
from ds_toolkit.errors import UserError
from ds_toolkit.tokenize import answer_spans
from ds_toolkit.tokenize.chat import ChatEncoder
from ds_toolkit.tokenize.chat_template import Renderer
from tests.support import tiny
from tests.support.ranks import exhaustive
from tests.support.tasks import rows_of, shown, splits_of, task_with
from tests.support.templates import TEMPLATES, tokenizer_for, turn

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def with_chatml(tokenizer, end="</s>"):
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template, tokenizer.eos_token = CHATML, end
    start = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    return tokenizer


def sentencepiece():
    """As Llama 2's, it marks the start of a text. As T5's, it has its special tokens among its likeliest pieces."""
    pieces = [(each, 0.0) for each in ("<unk>", "</s>", "<s>")] + [("▁", -1.0), ("\n", -1.0)]
    backend = Tokenizer(models.Unigram(pieces + [(chr(code), -2.0) for code in range(33, 123)], unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", eos_token="</s>", bos_token="<s>")
    tokenizer.add_tokens(["|"])
    return tokenizer


def public(name):
    return lambda: AutoTokenizer.from_pretrained(name)


TOKENIZERS = {
    "bytes": lambda: with_chatml(tiny.tokenizer()),
    "ends_with_its_turns": lambda: with_chatml(tiny.tokenizer(), "<|im_end|>"),
    "sentencepiece": lambda: with_chatml(sentencepiece()),
    "smollm2": public("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "granite": public("ibm-granite/granite-3.1-1b-a400m-instruct"),
}
NAMES = [*list(TOKENIZERS)[:3], exhaustive("smollm2"), exhaustive("granite")]


def control_tokens(tokenizer):
    """The special tokens that the template writes, and the end token."""
    text = tokenizer.apply_chat_template([turn("user", "q"), turn("assistant", "a")], tokenize=False)
    added = {each.content: at for at, each in tokenizer.added_tokens_decoder.items() if each.special}
    return {token: at for token, at in added.items() if token in text or token == tokenizer.eos_token}


def random_chat(generator, spellings):
    def text():
        words = [
            generator.choice([*spellings, "word", "<", "a|b", "7.", "x\ny"]) for _ in range(generator.randrange(6))
        ]
        return generator.choice(["", " "]).join(["Say", *words, "so"])

    return [turn(role, text()) for _ in range(generator.randrange(1, 4)) for role in ("user", "assistant")]


def require_text_kept(tokenizer, encode, chats):
    """Each chat has the control tokens that it has with harmless texts, and decodes to what the template writes."""
    controls = set(control_tokens(tokenizer).values())
    for chat in chats:
        harmless = [each | {"content": "text"} for each in chat]
        tokens, expected = encode(chat), encode(harmless)
        assert [each for each in tokens if each in controls] == [each for each in expected if each in controls]
        written = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        assert re.search(".*".join(re.escape(each["content"]) for each in chat), written, re.DOTALL), written


@pytest.mark.parametrize("name", NAMES)
def test_a_turn_never_becomes_a_delimiter_and_decodes_to_its_text(name):
    tokenizer, generator = TOKENIZERS[name](), random.Random(0)
    task = task_with(tokenizer)
    chats = [random_chat(generator, list(control_tokens(tokenizer))) for _ in range(30)]
    require_text_kept(tokenizer, lambda chat: task.encoder.encode(Chat(chat))["input_ids"], chats)
    rows, said = rows_of(task, [{"messages": chat} for chat in chats])
    spelling = [any(token in each["content"] for each in chat for token in control_tokens(tokenizer)) for chat in chats]
    assert f"spelt out in {sum(spelling)} rows" in said
    for chat, row in zip(chats, rows, strict=True):
        assert row["reference"] == chat[-1]["content"]
        assert sum(label in task.encoder.stop_tokens for label in row["labels"]) == len(chat) // 2


@pytest.mark.exhaustive
def test_no_public_template_makes_a_delimiter_of_a_turn():
    generator = random.Random(1)
    for path in TEMPLATES:
        encoder = ChatEncoder(tokenizer := tokenizer_for(path), {})
        spellings = [*encoder.endings, "<s>"]
        controls = {tokenizer.convert_tokens_to_ids(each) for each in spellings}
        for chat in (random_chat(generator, spellings) for _ in range(3)):
            harmless = [each | {"content": "text"} for each in chat]
            tokens, expected = (encoder.encode(Chat(each))[-1].tokens for each in (chat, harmless))
            assert [each for each in tokens if each in controls] == [each for each in expected if each in controls]
            assert all(each["content"] in tokenizer.decode(tokens) for each in chat), path.name


def test_an_added_token_is_meant_where_it_is_spelt():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<stop>"])
    tokenizer.chat_template = tiny.TEMPLATE.replace("<pad>", "<stop><pad>")
    (row,), said = rows_of(task_with(tokenizer, add_tokens=["<stop>"]), [{"question": "a<stop>b", "answer": "c"}])
    assert row["input_ids"].count(tokenizer.convert_tokens_to_ids("<stop>")) == 3 and not said


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_plain_answer_is_not_taught_to_stop_in_its_middle(kind):
    task = task_with(tiny.tokenizer(appends_end=kind == "t5"), kind)
    (row,), said = rows_of(task, [{"question": "Q", "answer": "use <s>x</s> here</s>\n"}])
    assert row["labels"].count(tiny.END) == 1 and task.encoder.spell(row["labels"]) == "use <s>x</s> here</s>"
    assert "spelt out in 1 row" in said


@pytest.mark.parametrize("name", NAMES)
def test_a_chat_has_the_same_tokens_however_it_is_stored(name):
    """So it has one start token and one end token, as turns, as a pair, or as text that is rendered already."""
    tokenizer = TOKENIZERS[name]()
    asked, answered = [turn("user", "Why?")], turn("assistant", "Because.")
    prompt = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
    text = tokenizer.apply_chat_template([*asked, answered], tokenize=False)
    closed = text.removeprefix(prompt)
    expected = tokenizer(text.rstrip(), add_special_tokens=False)["input_ids"]
    unopened = text.removeprefix("<s>")
    for record in (
        {"question": "Why?", "answer": "Because."},
        {"question": "Why?", "answer": closed},
        {"text": text},
        {"text": unopened},
        {"text": text + tokenizer.eos_token},
        {"prompt": prompt, "completion": "Because."},
        {"prompt": prompt, "completion": closed},
        {"instruction": prompt, "output": closed},
    ):
        task = task_with(tokenizer)
        (row,), _ = rows_of(task, [record])
        # A chat's tokens go on to the line break after its last turn, which is not learnt.
        assert row["input_ids"][: len(expected)] == expected, record
        assert len(row["input_ids"]) - len(expected) <= ("question" in record), record
        assert expected[-1] in task.encoder.stop_tokens


def test_a_text_that_has_its_start_token_gets_no_second():
    tokenizer = with_chatml(tiny.tokenizer())
    tokenizer.chat_template = None
    rows, _ = rows_of(task_with(tokenizer), [{"text": "ab"}, {"text": "<s>ab</s>\n"}])
    assert [tokenizer.decode(row["input_ids"]) for row in rows] == ["<s>ab</s>"] * 2


@pytest.mark.parametrize("name", NAMES)
def test_the_order_of_rows_changes_no_row(name):
    tokenizer, generator = TOKENIZERS[name](), random.Random(2)
    rendered = tokenizer.apply_chat_template([turn("user", "Q")], tokenize=False, add_generation_prompt=True)
    texts = [rendered, "plain", f"with {tokenizer.eos_token} inside", "été"]
    records = [{"prompt": generator.choice(texts), "completion": f"A{at}"} for at in range(20)]
    first, second = (rows_of(task_with(tokenizer), each)[0] for each in (records, records[::-1]))
    assert [(row["input_ids"], row["labels"]) for row in first] == [(r["input_ids"], r["labels"]) for r in second[::-1]]


def test_answers_that_would_be_learnt_as_unknown_are_refused_or_counted():
    records = [{"question": "Q", "answer": answer} for answer in ("{a}", "{b}", "c")]
    with pytest.raises(UserError, match=r"2 of the 3 answers.*'\{', '\}'.*--add_tokens"):
        rows_of(task_with(sentencepiece(), "t5"), records)
    said = rows_of(task_with(sentencepiece(), "t5"), [*records[1:], {"question": "你", "answer": "d"}])[1]
    assert "loses characters in 2 rows of rows (row 1; row 3): '{', '}', '你'" in said
    tokenizer = sentencepiece()
    tokenizer.add_tokens(["{", "}"])
    assert rows_of(task_with(tokenizer, "t5"), records)[1] == ""


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["google-t5/t5-small", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_decoding_gives_the_text_back_or_the_loss_is_counted(name):
    tokenizer, generator = AutoTokenizer.from_pretrained(name), random.Random(3)
    parts = ["word", "Word", " ", "  ", "\n", "\t", "{", "你好", "żół", "\U0001f600", "ﬁ", "\x04", "<"]
    answers = ["a" + "".join(generator.choices(parts, k=generator.randrange(4))) + "z" for _ in range(200)]
    task = task_with(tokenizer, "t5" if "t5" in name else "llama")
    rows, said = rows_of(task, [{"question": "Q", "answer": each} for each in answers], "validation")
    for answer, row in zip(answers, rows, strict=True):
        labels = [label for label in row["labels"][:-1] if label != IGNORED]
        assert (tokenizer.decode(labels, clean_up_tokenization_spaces=False) != answer) == bool(row["lost"]), answer
    lost = sum(bool(row["lost"]) for row in rows)
    assert (f"in {lost} rows" in said) == bool(lost)


def test_t5_is_refused_answers_in_chinese():
    with pytest.raises(UserError, match="'你'"):
        rows_of(task_with(sentencepiece(), "t5"), [{"question": "Q", "answer": "你好"}])


def exchanges(count):
    return [turn(role, f"{role} {at}") for at in range(count) for role in ("user", "assistant")]


def test_a_chat_ten_times_as_long_takes_ten_times_the_work(monkeypatch):
    written, render = [], Renderer.__call__
    monkeypatch.setattr(Renderer, "__call__", lambda *a, **k: written.append(text := render(*a, **k)) or text)
    encoder, work = ChatEncoder(with_chatml(tiny.tokenizer()), {}), []
    for count in (1, 100, 1000):
        written.clear()
        (encoded,) = encoder.encode(Chat(exchanges(count)))
        work.append(sum(map(len, written)))
    assert work[2] < 12 * work[1]
    learnt = encoder.tokenizer.decode([label for label in encoded.labels if label != IGNORED])
    assert learnt == "".join(f"assistant {at}<|im_end|>" for at in range(1000))


def long_chat_matches(tokenizer, monkeypatch):
    chat = exchanges(20)
    chat[7] |= {"is_learnt": False}
    for turns in (chat, chat[:-1]):
        with monkeypatch.context() as patch:
            found = ChatEncoder(tokenizer, {}).encode(Chat(turns))
            patch.setattr(answer_spans, "_MOST_ANSWERS_RENDERED_WHOLE", 100)
            assert found == ChatEncoder(tokenizer, {}).encode(Chat(turns))


@pytest.mark.parametrize(
    "template",
    [
        CHATML,
        CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}").replace("assistant\n", "assistant "),
        CHATML.replace("in messages", "in messages[-9:]"),
        CHATML.replace("{{ bos_token }}", "{{ bos_token }}{{ 'long' if messages | length > 12 }}"),
    ],
    ids=["plain", "numbered", "forgetful", "counting"],
)
def test_a_long_chat_is_encoded_as_if_each_prompt_were_written_whole(template, monkeypatch):
    tokenizer = with_chatml(tiny.tokenizer())
    tokenizer.chat_template = template
    long_chat_matches(tokenizer, monkeypatch)


@pytest.mark.exhaustive
def test_a_long_chat_is_encoded_alike_under_every_public_template(monkeypatch):
    for path in TEMPLATES[::3]:
        long_chat_matches(tokenizer_for(path), monkeypatch)


def test_an_instruct_model_is_trained_through_its_template():
    row = {"instruction": "Q", "output": "A"}
    for values, expected in (
        ({}, "<s>user:Q<pad><s>assistant:[A<pad>]"),
        ({"apply_chat_template": False}, "Q\n[A</s>]"),
    ):
        tokenizer = tiny.tokenizer()
        tokenizer.chat_template = tiny.TEMPLATE
        splits, said = splits_of(task := task_with(tokenizer, **values), train=[row])
        assert (shown(task, splits["train"]), said) == ([expected], "")
