"""A combination's model, rows and flags, and the plain PyTorch process to hold its run against."""

import copy
import math
import shutil
from functools import partial
from itertools import count, groupby

import peft
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from tests.support import episodes, grpo, half, labelled, preferences, reference, speech, tiny, vision
from tests.support.encoders import in_batch_loss, text_rows
from tests.support.parity import strategy_flags
from tests.support.ranks import read_json, read_lines, toolkit, write_lines

_CLASSIFIER = transformers.AutoModelForSequenceClassification
_CLASSES = ["maybe", "no", "yes"]
_LOADERS = dict.fromkeys(("reward", "classification", "reranking"), _CLASSIFIER)
_LOADERS["token_classification"] = transformers.AutoModelForTokenClassification
_LOADERS["speech_recognition"] = transformers.AutoModelForSpeechSeq2Seq
_WHOLE_ROWS = ("seq2seq", "classification", "embedding", "reranking", "token_classification", "speech_recognition")
_RANK = 4
_GRPO = {"beta": 0.3, "loss_type": "grpo"}
_ON_ZERO = {"sequence": ("zero3", {"sequence_parallel": 2}), "experts": ("zero2", {"expert_parallel": 2})}
CACHED_PREFIX = [*range(100, 160)]


def _after_prefix(row):
    """The row after a long prefix that is not learnt. Rows of images, or of tasks that cannot share, stay."""
    if "prompt_ids" in row:
        return row | {"prompt_ids": CACHED_PREFIX + row["prompt_ids"]}
    if "Divisor" in row:
        return row | {"prompt": "x" * len(CACHED_PREFIX) + row["prompt"]}
    if "labels" in row and len(row["labels"]) == len(row["input_ids"]):
        return {"input_ids": CACHED_PREFIX + row["input_ids"], "labels": [-100] * len(CACHED_PREFIX) + row["labels"]}
    return row


class Case:
    def __init__(self, combination, stored, tmp_path):
        self.combination, self.task, self.scratch = combination, combination.task, tmp_path
        self.folder, self.output = shutil.copytree(stored, tmp_path / "model"), tmp_path / "out"
        self.has_images = combination.family == "llava"
        self.rows = self._rows()
        if combination.prefixes == "cached":
            self.rows = [*map(_after_prefix, self.rows)]
        self.flags = reference.RECIPE | {
            "task": {"on_policy": "distillation", "episodes": "grpo"}.get(self.task, self.task),
            "model_name_or_path": self.folder,
            "train_file": write_lines(tmp_path / "rows.jsonl", self.rows),
            "output_dir": self.output,
            "per_device_train_batch_size": {"several": 1, "one": 40}.get(combination.micro_batches),
            # The longer rows are above it, and run alone.
            "micro_batch_tokens": 30 if combination.micro_batches == "token_budget" else None,
            "lora_rank": None if combination.adapter == "full" else _RANK,
            "use_dora": combination.adapter == "dora" or None,
            "load_in_4bit": combination.weights == "4bit" or None,
            "torch_compile": combination.compilation == "compiled" or None,
            "bf16": combination.precision == "bf16" or None,
            "fp16": combination.precision == "fp16" or None,
            "selective_checkpointing": combination.checkpointing == "selective" or None,
        }
        if combination.reading == "streamed":
            steps = math.ceil(len(self.rows) / self.flags["global_batch_size"]) * self.flags["num_train_epochs"]
            self.flags |= {"streaming": True, "max_steps": steps}
        if combination.prefixes != "apart" or self.task not in _WHOLE_ROWS:
            self.flags["share_prefixes"] = combination.prefixes != "apart"
        if self.task in ("dpo", "kto", "orpo", "simpo"):
            self.flags["beta"] = preferences.BETA
        elif self.task == "embedding":
            self.flags["pooling"] = "mean"
        elif self.task == "grpo":
            transformers.GenerationConfig(eos_token_id=grpo.ENDS).save_pretrained(self.folder)
            self.flags |= _GRPO | {"reward_funcs": [f"{grpo.FILE}:token_sum"], "num_generations": grpo.GROUP}
            self.flags["max_completion_length"] = grpo.LENGTH
        elif self.task == "episodes":
            self.flags |= _GRPO | episodes.WITH_ENVIRONMENT | {"num_generations": grpo.GROUP}
            # After a long prefix the model seldom calls, and the environment alone would give a group equal rewards.
            self.flags["reward_funcs"] = f"{grpo.FILE}:token_sum"
            if not combination.reasons():
                episodes.save(tiny.load(self.folder), self.folder)
        elif self.task in ("distillation", "on_policy"):
            tiny.model("granite", num_hidden_layers=3).save_pretrained(tmp_path / "teacher")
            self.flags["teacher_model_name_or_path"] = tmp_path / "teacher"
            if self.task == "on_policy":
                transformers.GenerationConfig(eos_token_id=grpo.ENDS).save_pretrained(self.folder)
                self.flags |= {"lmbda": 1, "max_completion_length": grpo.LENGTH}
        elif self.task in _LOADERS.keys() - {"speech_recognition"} and not combination.reasons():
            self._add_head()

    def _rows(self):
        if self.has_images:
            if self.task == "dpo":
                return vision.pairs(self.scratch)
            # The first three chats have images. With the others, a task that takes no images might refuse the chats for
            # their columns before it has seen an image.
            return vision.chats(self.scratch)[: None if self.task == "causal_lm" else 3]
        make = {
            "causal_lm": tiny.tree_rows,
            "distillation": tiny.tree_rows,
            "seq2seq": partial(tiny.token_rows, "t5"),
            "kto": preferences.judged,
            "grpo": grpo.prompts,
            "on_policy": grpo.prompts,
            "episodes": partial(grpo.prompts, lengths=(1, 3), prefix=""),
            "classification": partial(text_rows, "text", label=_CLASSES),
            "reranking": labelled.ranked_rows,
            "token_classification": labelled.tagged_rows,
            "speech_recognition": partial(speech.rows, self.scratch),
            "embedding": partial(text_rows, "anchor", "positive", "negative"),
        }
        return make.get(self.task, preferences.pairs)()

    def _add_head(self):
        """A new head has no stock value, so the run is given one."""
        names = {"classification": _CLASSES, "token_classification": labelled.TAGS}.get(self.task, ["LABEL_0"])
        config = transformers.AutoConfig.from_pretrained(
            self.folder, pad_token_id=tiny.PAD, id2label=dict(enumerate(names))
        )
        if self.task == "token_classification":
            config.classifier_dropout = 0.0
        torch.manual_seed(0)
        self._loader().from_pretrained(self.folder, config=config).save_pretrained(self.folder)

    def layout(self, strategy):
        zero, more = _ON_ZERO.get(strategy, (strategy, {}))
        return strategy_flags(zero, self.scratch) | more

    def _loader(self):
        config = transformers.AutoConfig.from_pretrained(self.folder)
        if self.task == "embedding":
            return transformers.AutoModelForTextEncoding if config.is_encoder_decoder else transformers.AutoModel
        return _LOADERS.get(self.task) or tiny.auto_class(config)

    def _base(self):
        if self.flags["load_in_4bit"]:
            return reference.rounded_to_4_bits(self.folder, self._loader())
        return self._loader().from_pretrained(self.folder)

    def _adapted(self, model):
        """With a new adapter on the layers that the run chose."""
        config = peft.LoraConfig.from_pretrained(self.output)
        assert (config.r, config.use_dora) == (_RANK, bool(self.flags["use_dora"]))
        config.inference_mode = False
        torch.manual_seed(42)
        return peft.get_peft_model(model, config)

    def _loss(self, model, start):
        """The loss of a step's rows."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)

        def tokens(text):
            return torch.tensor([tokenizer(text)["input_ids"]])

        def classification(rows):
            logits = torch.cat([model(input_ids=tokens(row["text"])).logits for row in rows])
            return cross_entropy(logits, torch.tensor([_CLASSES.index(row["label"]) for row in rows]))

        def embedding(rows):
            return in_batch_loss(lambda text: model(input_ids=tokens(text))[0][0].mean(dim=0), rows)

        if self.has_images:
            plain = vision.Reference(self.folder)
            loss = partial(plain.dpo, model, start) if self.task == "dpo" else partial(plain.supervised, model)
            return vision.stepping_idle_parts(model, loss, self.rows[:1])
        if self.task in ("grpo", "episodes", "on_policy"):
            logged = groupby(read_lines(self.output / "completions.jsonl"), lambda line: line["step"])
            if self.task != "on_policy":
                return lambda _: grpo.loss(model, start, list(next(logged)[1]), **_GRPO)[0]
            teacher = tiny.load(self.scratch / "teacher")
            return lambda _: preferences.distillation(model, teacher, [*map(grpo.sampled_row, next(logged)[1])])[0]
        if self.task in preferences.LOSSES:
            second = tiny.load(self.scratch / "teacher") if self.task == "distillation" else start
            return lambda rows: preferences.LOSSES[self.task](model, second, rows)[0]
        own = {"classification": classification, "embedding": embedding}
        own["reranking"] = partial(labelled.ranking_loss, model, tokenizer)
        own["token_classification"] = partial(labelled.tagging_loss, model, tokenizer)
        own["speech_recognition"] = partial(speech.loss, self.folder, model)
        return own.get(self.task, partial(reference.mean_loss, model))

    def _saved(self):
        if self.flags["lora_rank"]:
            return peft.PeftModel.from_pretrained(self._base(), self.output)
        return self._loader().from_pretrained(self.output, dtype=torch.float32)

    def check_comparison(self):
        """`compare` scores the saved model on this layout as one plain process does, with a metric of the user's."""
        has_plain_loss = self.task in ("causal_lm", "seq2seq", "dpo", "orpo", "simpo", *_LOADERS)
        has_answers = self.task in ("causal_lm", "distillation", "seq2seq") and not self.has_images
        # In 4 bits and in half precision, the base is rounded otherwise than the reference's.
        is_exact = self.combination.precision == "fp32" and not self.flags["load_in_4bit"]
        values = {name: self.flags[name] for name in ("bf16", "fp16")} | self.layout(self.combination.strategy)
        values |= {"validation_file": self.flags["train_file"], "output_dir": self.scratch / "comparison"}
        if self.task == "on_policy":
            # A student is scored on rows with answers.
            values["validation_file"] = write_lines(self.scratch / "answered.jsonl", tiny.tree_rows())
        if has_answers:
            values |= {"metrics": f"{grpo.FILE}:token_sum", "generation_max_length": 4}
        toolkit("compare", self.output, **values).succeeded()
        scores = read_json(values["output_dir"] / "comparison.json")["models"][-1]["scores"]
        assert scores and ("token_sum" in scores) == has_answers, scores
        if has_plain_loss and is_exact:
            expected = self._loss(self._saved().eval().requires_grad_(), self._base())(self.rows).item()
            assert scores["loss"] == pytest.approx(expected, rel=reference.TOLERANCE)

    def check(self):
        """Each step's loss, gradient norm and learning rate, and the final weights."""
        model = self._base()
        start = copy.deepcopy(model)
        model, saved = self._adapted(model) if self.flags["lora_rank"] else model, self._saved()
        for name, parameter in model.named_parameters():
            parameter.requires_grad &= "vision_tower" not in name and (self.task != "embedding" or "pooler" not in name)
        names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]

        def weights(network):
            return torch.cat([network.get_parameter(name).detach().flatten() for name in names])

        initial, untrained = weights(model), copy.deepcopy(model)
        rows = preferences.with_partners(self.rows) if self.task == "kto" else self.rows
        log = reference.train(model, rows, loss=self._loss(model, start), must_clip=False)
        logged = read_lines(self.output / "metrics.jsonl")
        moved = reference.distance(initial, weights(model))
        assert len(logged) == len(log) and moved > 10 * reference.TOLERANCE, "the comparison would pass untrained"
        if dtype := half.DTYPES.get(self.combination.precision):
            plain = half.MixedPrecision(untrained, dtype)
            loss = plain.with_master_gradients(self._loss(plain.network, half.cast(start, dtype)))
            plain_log = reference.train(untrained, rows, loss=loss, must_clip=False)
            half.assert_log_is_as_near(logged, plain_log, log, dtype)
            # A full model is saved in the run's precision, and an adapter in fp32.
            plain_weights = weights(untrained).to(torch.float32 if self.flags["lora_rank"] else dtype).float()
            half.assert_weights_are_as_near(weights(saved), plain_weights, weights(model), initial)
            return
        # GRPO's advantages add up to zero, and so may its loss.
        margin = reference.TOLERANCE / 100 if self.task in ("grpo", "episodes") else 0
        for step, line, expected in zip(count(1), logged, log):
            found = {name: line[name] for name in expected}
            assert line["step"] == step, line
            assert found == pytest.approx(expected, rel=reference.TOLERANCE, abs=margin), (step, found, expected)
        assert reference.distance(weights(saved), weights(model)) < min(reference.TOLERANCE, moved / 3)
