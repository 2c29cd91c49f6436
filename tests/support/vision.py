"""Tiny vision-language models with their processors, rows with images, and their loss in plain PyTorch.

The reference calls the processor on one row's text and images, and the model on all that the processor returns.
"""

import json
import random

import numpy as np
import torch
import transformers
from PIL import Image
from torch.nn.functional import logsigmoid

from ds_toolkit.compat.transformers.processors import load_processor
from tests.support import architectures, preferences, tiny

_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 4}
_SQUARE = {"height": 16, "width": 16}
# By kind: what its template writes for an image, its tokenizer's own tokens, and its processor's files.
KINDS = {
    "idefics3": (
        "<image>",
        {"a": "<image>", "b": "<fake_token_around_image>", "c": "<end_of_utterance>", "d": "<global-img>"},
        {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}}
        | {"max_image_size": {"longest_edge": 16}},
    ),
    "llava": (
        "<image>\n",
        {"image_token": "<image>"},
        {"processor_class": "LlavaProcessor", "patch_size": 4, "num_additional_image_tokens": 1}
        | {"vision_feature_select_strategy": "default"},
        {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 16}, "crop_size": _SQUARE},
    ),
    "qwen2_5_vl": (
        "<|vision_start|><|image_pad|><|vision_end|>",
        {"a": "<|image_pad|>", "b": "<|vision_start|>", "c": "<|vision_end|>", "d": "<|video_pad|>"},
        {"processor_class": "Qwen2_5_VLProcessor"},
        {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4}
        | {"size": {"shortest_edge": 64, "longest_edge": 1024}},
    ),
    "gemma3": (
        "<start_of_image>",
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        {"processor_class": "Gemma3Processor", "image_seq_length": 4},
        {"image_processor_type": "Gemma3ImageProcessor", "size": _SQUARE},
    ),
}
# transformers also has a class for this one's text side alone.
MORE = {"qwen3_5": (*KINDS["qwen2_5_vl"][:2], {"processor_class": "Qwen3VLProcessor"}, KINDS["qwen2_5_vl"][3])}
_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ MARK if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<pad>{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def _config(kind, first, text, tower):
    text = architectures.DENSE | {"vocab_size": first + 6, "max_position_embeddings": 2048} | text
    tower = _TOWER | tower
    if "qwen" in kind:
        own = {"depth": tower["num_hidden_layers"], "num_heads": 2, "out_hidden_size": text["hidden_size"]}
        own |= {"window_size": 16, "fullatt_block_indexes": [1]} if kind in KINDS else {"num_position_embeddings": 16}
        tower = {name: tower[name] for name in ("hidden_size", "intermediate_size", "patch_size")} | own
        names = ("image_token_id", "vision_start_token_id", "vision_end_token_id", "video_token_id")
        ids = {name: first + at for at, name in enumerate(names)}
        return {"text_config": architectures.KINDS[kind]["text_config"] | text, "vision_config": tower} | ids
    if kind == "gemma3":
        text |= {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
        ids = {"image_token_index": first, "boi_token_index": first + 1, "eoi_token_index": first + 2}
        return {"text_config": text, "vision_config": tower, "mm_tokens_per_image": 4} | ids
    if kind == "llava":
        tower |= {"model_type": "clip_vision_model"}
        return {"text_config": text | {"model_type": "llama"}, "vision_config": tower, "image_token_index": first}
    own = {"image_token_id": first, "scale_factor": 2, "pad_token_id": None}
    return {"text_config": text | {"model_type": "llama"}, "vision_config": tower} | own


def save(folder, kind, text=(), tower=(), images=(), processor=()):
    """Write a model as the hub has it: its template is the processor's, and its tokenizer has none."""
    mark, tokens, of_processor, of_images = (KINDS | MORE)[kind]
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<pad>", *tokens.values()]})
    tokenizer.save_pretrained(folder)
    named = {name: token for name, token in tokens.items() if len(name) > 1}
    stored = json.loads((folder / "tokenizer_config.json").read_text()) | named
    files = {"tokenizer_config": stored, "processor_config": of_processor | dict(processor)}
    files |= {"preprocessor_config": of_images | dict(images)}
    files |= {"chat_template": {"chat_template": _TEMPLATE.replace("MARK", repr(mark))}}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_config(kind, tiny.VOCABULARY, dict(text), dict(tower)))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        # Gemma's projector starts at zero, and images would not matter.
        if "projection_weight" in name:
            weight.data.normal_(std=0.3)
    model.save_pretrained(folder)
    return folder


def load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def picture(path, seed, size=(24, 12)):
    Image.fromarray(np.random.RandomState(seed).randint(0, 256, (size[1], size[0], 3), np.uint8)).save(path)
    return str(path)


def chats(folder):
    """23 chats, in steps of 11, 11 and 1: the second has a single image, and the last none.

    Rows 0 and 1 differ in their images alone, and rows 1 and 2 ask about the same one.
    """
    generator, sizes = random.Random(0), [(24, 12), (24, 12), (16, 40), (20, 20)]
    files = [picture(folder / f"{at}.png", at, size) for at, size in enumerate(sizes)]
    shown = {0: [0], 1: [1], 2: [1], 4: [2, 3], 7: [3], 9: [0, 2], 14: [2]}

    def words(*lengths):
        return "".join(generator.choice("abcdefgh") for _ in range(generator.choice(lengths)))

    rows = []
    for number in range(23):
        parts = [{"type": "image", "path": files[at]} for at in shown.get(number, ())]
        question = [{"type": "text", "text": "Look at this:"}, *parts[:1], {"type": "text", "text": words(1, 9, 30)}]
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": words(1, 4, 20)}]
        turns += [{"role": "user", "content": parts[1:]}, {"role": "assistant", "content": words(3)}] * (len(parts) > 1)
        rows.append({"messages": turns})
    rows[1]["messages"] = json.loads(json.dumps(rows[0]["messages"]).replace(files[0], files[1]))
    return rows


def pairs(folder):
    asked = [row["messages"] for row in chats(folder)]
    other = [
        {"role": "assistant", "content": each[-1]["content"][::-1][: 1 + at] + "abc"[at % 3]}
        for at, each in enumerate(asked)
    ]
    return [{"prompt": each[:-1], "chosen": each[-1:], "rejected": [no]} for each, no in zip(asked, other, strict=True)]


class Reference:
    """What a model makes of chats, one at a time."""

    def __init__(self, folder):
        self.processor = load_processor(str(folder))

    def inputs(self, turns, cue=False):
        text = self.processor.tokenizer.apply_chat_template(
            turns, chat_template=self.processor.chat_template, tokenize=False, add_generation_prompt=cue
        )
        parts = [part for turn in turns if isinstance(turn["content"], list) for part in turn["content"]]
        images = [Image.open(part["path"]).convert("RGB") for part in parts if part["type"] == "image"]
        return self.processor(text=[text], images=[images] if images else None, return_tensors="pt")

    def token_logs(self, model, turns, first_learnt=0):
        inputs = self.inputs(turns)
        tokens, learnt = inputs["input_ids"][0], []
        for at in (at for at, turn in enumerate(turns) if turn["role"] == "assistant" and at >= first_learnt):
            learnt += range(
                *(each["input_ids"].shape[1] for each in (self.inputs(turns[:at], True), self.inputs(turns[: at + 1])))
            )
        learnt = torch.tensor(learnt)
        return model(**inputs).logits[0].log_softmax(dim=-1)[learnt - 1, tokens[learnt]]

    def supervised(self, model, rows):
        return -torch.cat([self.token_logs(model, row["messages"]) for row in rows]).mean()

    def dpo(self, model, start, rows):
        def ratio(row, side):
            turns, count = row["prompt"] + row[side], len(row["prompt"])
            with torch.no_grad():
                before = self.token_logs(start, turns, count).double().sum()
            return self.token_logs(model, turns, count).double().sum() - before

        margins = torch.stack([ratio(row, "chosen") - ratio(row, "rejected") for row in rows])
        return -logsigmoid(preferences.BETA * margins).mean()

    def answer(self, model, turns, tokens, **options):
        inputs = self.inputs(turns, cue=True)
        ends = {"eos_token_id": [tiny.PAD, tiny.END], "pad_token_id": tiny.PAD}
        output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, **ends, **options)
        return self.processor.tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def stepping_idle_parts(model, loss, rows):
    """The loss, with a gradient of zeros for what an image would have reached, as docs/images.md says."""
    loss(rows).backward()
    reached = [each for each in model.parameters() if each.grad is not None]
    model.zero_grad()
    return lambda rows: loss(rows) + 0 * sum(each.sum() for each in reached)
