"""Seeded combinations of features, among which every two values of different dimensions occur together."""

import random
from collections import defaultdict
from itertools import combinations, product
from typing import NamedTuple

from ds_toolkit.config import exclusions as table

_UNSTREAMED = {table.UNSTREAMED_TASK}
_OF_DECODERS = {table.DECODER_TASK, table.TEXT_TASK} | _UNSTREAMED
_NO_PLAN = {table.DENSE, table.NO_TENSOR_PLAN}
_NO_HEADS = {table.NO_CLASSIFIER, table.NO_TOKEN_CLASSIFIER}
_OFFLOAD_3 = {table.ZERO_3, table.OFFLOAD}
# Each dimension's values, with their features in the table of what goes together.
DIMENSIONS = {
    "task": {
        "causal_lm": {table.DECODER_TASK},
        "dpo": {table.DECODER_TASK} | _UNSTREAMED,
        **dict.fromkeys(("kto", "orpo", "simpo"), _OF_DECODERS),
        "reward": _OF_DECODERS | {table.CLASSIFIES},
        "distillation": _OF_DECODERS - _UNSTREAMED | {table.SECOND_MODEL},
        "on_policy": _OF_DECODERS | {table.SECOND_MODEL, table.ON_POLICY},
        # "episodes" is GRPO in an environment with a tool.
        **dict.fromkeys(("grpo", "episodes"), _OF_DECODERS | {table.GRPO}),
        "seq2seq": {table.SEQ2SEQ, table.WHOLE_ROWS, table.TEXT_TASK},
        "classification": {table.CLASSIFIES, table.WHOLE_ROWS, table.TEXT_TASK} | _UNSTREAMED,
        "reranking": {table.CLASSIFIES, table.WHOLE_ROWS, table.TEXT_TASK} | _UNSTREAMED,
        "token_classification": {table.TAGS, table.WHOLE_ROWS, table.TEXT_TASK} | _UNSTREAMED,
        "speech_recognition": {table.SPEECH_TASK, table.WHOLE_ROWS, table.TEXT_TASK, table.OWN_PASS} | _UNSTREAMED,
        "embedding": {table.WHOLE_ROWS, table.TEXT_TASK, table.OWN_PASS} | _UNSTREAMED,
    },
    "strategy": {
        **{name: set() for name in ("single", "ddp", "zero1")},
        "zero2": {table.ZERO_2},
        "zero3": {table.ZERO_3},
        "zero2-offload": {table.ZERO_2, table.OFFLOAD},
        "zero3-offload": _OFFLOAD_3,
        "zero3-nvme": _OFFLOAD_3 | {table.NVME},
        **{name: {table.STAGES} for name in ("mp", "pipeline")},
        "tp": {table.TENSORS},
        "sequence": {table.SEQUENCE},
        "experts": {table.EXPERTS},
    },
    "family": {
        "llama": {table.DECODER, table.DENSE},
        "gpt2": {table.DECODER} | _NO_PLAN,
        "mixtral": {table.DECODER},
        "lfm2": {table.DECODER, table.DENSE, table.HYBRID} | _NO_HEADS,
        "qwen3_next": {table.DECODER, table.HYBRID, table.NO_TENSOR_PLAN},
        "gemma2": {table.DECODER, table.DENSE},
        "t5": {table.ENCODER_DECODER} | _NO_PLAN,
        "bert": {table.ENCODER} | _NO_PLAN,
        "llava": {table.DECODER, table.IMAGES} | _NO_HEADS | _NO_PLAN,
        "whisper": {table.ENCODER_DECODER, table.WHISPER} | _NO_HEADS | _NO_PLAN,
    },
    "adapter": {"full": {table.ALL_WEIGHTS}, "lora": {table.LORA}, "dora": {table.LORA, table.DORA}},
    "weights": {"unquantised": set(), "4bit": {table.FOUR_BITS}},
    "compilation": {"eager": set(), "compiled": {table.COMPILE}},
    # "cached" rows all start with a long prefix, which goes into the prefix cache.
    "prefixes": {"apart": set(), "shared": {table.SHARING}, "cached": {table.SHARING}},
    "reading": {"whole": set(), "streamed": {table.STREAMING}},
    "micro_batches": {"one": set(), "several": set(), "token_budget": set()},
    "checkpointing": {"kept": set(), "selective": set()},
    # Whether half of the run is on another layout, and which half.
    "resume": {"uninterrupted": set(), "resumed_here": set(), "resumed_elsewhere": set()},
    "output": {"disk": set(), "object_store": set()},
    "precision": {"fp32": set(), "bf16": set(), "fp16": set()},
}
# What each adds to a run's time. Their pairs are covered first, in as few combinations as may be.
_COSTS = {"compiled": 10, "resumed_here": 2, "resumed_elsewhere": 2}
_CANDIDATES = 60


class Combination(NamedTuple):
    task: str
    strategy: str
    family: str
    adapter: str
    weights: str
    compilation: str
    prefixes: str
    reading: str
    micro_batches: str
    checkpointing: str
    resume: str
    output: str
    precision: str

    def __str__(self):
        return " ".join(self)

    def reasons(self):
        """Why the table refuses it, if it does."""
        features = set().union(*(values[each] for values, each in zip(DIMENSIONS.values(), self, strict=True)))
        features |= {table.NON_SPEECH_TASK} if table.SPEECH_TASK not in features else set()
        features |= {table.NOT_WHISPER} if table.WHISPER not in features else set()
        return [each.reason for each, _ in table.conflicts(features)]

    def pairs(self):
        return set(combinations(self, 2))

    def other_strategy(self):
        """The layout of the run's other half."""
        others = [each for each in DIMENSIONS["strategy"] if not self._replace(strategy=each).reasons()]
        return random.Random(str(self)).choice([each for each in others if each != self.strategy] or ["single"])


def all_pairs():
    return [pair for first, second in combinations(DIMENSIONS.values(), 2) for pair in product(first, second)]


def _precision_of(pair):
    return next((each for each in pair if each in DIMENSIONS["precision"]), "fp32")


def _cost(values):
    return sum(_COSTS.get(each, 0) for each in values)


def covering(seed):
    """Combinations that have every pair. A refused one counts for one pair only, which no allowed one has.

    The pairs without half precision are covered first, in fp32, where the comparison is strictest.
    """
    draw, (*decisive, micro_batches, levels, resumes, outputs, _) = random.Random(seed), DIMENSIONS.values()
    with_value, faults = defaultdict(set), {}
    # The table says nothing of the last five dimensions.
    for values in product(*decisive):
        faults[values] = len(Combination(*values, "one", "kept", "uninterrupted", "disk", "fp32").reasons())
        for value in values:
            with_value[value].add(values)
    chosen, covered = [], set()
    for pair in sorted(all_pairs(), key=lambda pair: (_precision_of(pair) != "fp32", -_cost(pair))):
        if pair in covered:
            continue
        fitting = set(faults).intersection(*(with_value[each] for each in pair if each in with_value))
        fewest = min(map(faults.get, fitting))
        fitting = sorted(each for each in fitting if faults[each] == fewest)
        free = [
            [each for each in values if each in pair] or list(values)
            for values in (micro_batches, levels, resumes, outputs)
        ]
        free.append([_precision_of(pair)])
        drawn = [Combination(*draw.choice(fitting), *map(draw.choice, free)) for _ in range(_CANDIDATES)]
        gains = [sum(1 + _cost(new) for new in each.pairs() - covered) * (not fewest) - _cost(each) for each in drawn]
        best = drawn[gains.index(max(gains))]
        chosen.append(best)
        covered |= {pair} if fewest else best.pairs()
    return chosen
