"""The samplers against a plain loop that runs the whole text for every token, and shares no code with them."""

import math
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx

from ds_toolkit.compat.torch.compiler import graphs_compiled
from ds_toolkit.errors import UserError
from ds_toolkit.models.inspect.plain_decoders import PLAIN_DECODERS
from ds_toolkit.ops.attention import varlen
from ds_toolkit.ops.attention.packing import enable_packing
from ds_toolkit.ops.compiled import CompiledBlocks
from ds_toolkit.ops.decoding import cache, forward, padded, slots
from ds_toolkit.ops.decoding.draws import choose
from ds_toolkit.ops.decoding.padded import PaddedSampler
from ds_toolkit.ops.decoding.requests import Group, Rules
from ds_toolkit.ops.decoding.sampler import SharedCacheSampler
from tests.support import grpo, tiny
from tests.support.tasks import fast_paths, verified

CPU = torch.device("cpu")
RULES = Rules(grpo.ENDS, 0.8)
COMMON = list(range(150, 190))


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def split_mix(seed, index):
    state = (seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


def test_the_reference_generator_is_splitmix64():
    assert [split_mix(1234567, index) for index in range(2)] == [6457827717110365317, 3203168211198807973]


def sampled_plainly(model, prompt, seed, length):
    def race(weights, first):
        times = [-math.log(((split_mix(stream, first + at) >> 12) + 0.5) / 2**52) for at in range(len(weights))]
        return int(np.argmax(np.divide(weights, times)))

    tokens = []
    while len(tokens) < length and not set(tokens) & set(grpo.ENDS):
        logits = model(torch.tensor([prompt + tokens], device=model.device)).logits[0, -1]
        blocks, stream = (logits / RULES.temperature).softmax(dim=0).split(256), split_mix(seed, len(tokens))
        block = race([float(each.sum()) for each in blocks], 0)
        tokens.append(256 * block + race(blocks[block].tolist(), len(blocks)))
    return tokens


def groups_of(prefix=(), size=5):
    lengths = {17: 14, 1: 14, 4: 3, 9: 20}
    return [
        Group([*prefix, *range(5 + length, 5 + 2 * length)], [length * 10 + at for at in range(size)], limit)
        for length, limit in lengths.items()
    ]


def assert_equal_plain(model, groups, found):
    wanted = [(group.prompt, seed, group.max_length) for group in groups for seed in group.seeds]
    assert [each.tokens for each in found] == [sampled_plainly(model, *each) for each in wanted]
    for each, (prompt, _, _) in zip(found, wanted, strict=True):
        logs = grpo.token_logs(model, prompt, each.tokens, RULES.temperature)
        assert each.log_probability == pytest.approx(logs.sum().item(), rel=1e-4)
        assert each.is_truncated == (each.tokens[-1] not in grpo.ENDS)


def packed(kind, **changes):
    model = tiny.model(kind, **changes).eval()
    assert enable_packing(model) is None
    return model


@contextmanager
def recorded_passes(model):
    """The positions of each forward pass."""
    passes = []
    hook = model.register_forward_pre_hook(
        lambda _, __, inputs: passes.append(inputs["position_ids"][0].tolist()), with_kwargs=True
    )
    with hook:
        yield passes


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "mixtral", "gemma3n_text", "deepseek_v3"])
@pytest.mark.parametrize(("prefix", "size", "count"), [((), 5, 64), (COMMON, 5, 6), (COMMON, 1, 2)])
def test_a_completion_is_what_its_seed_gives_alone(kind, prefix, size, count, monkeypatch):
    monkeypatch.setattr(slots, "_FIRST_ROOM", 1)
    monkeypatch.setattr(slots, "_ALIGNMENT", 2)
    model, groups = packed(kind), groups_of(prefix, size)
    assert_equal_plain(model, groups, SharedCacheSampler(model, CPU, RULES, count).sample(groups))


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_the_operators_that_a_gpu_uses_and_a_prefill_in_parts(kind, monkeypatch):
    monkeypatch.setattr(cache, "cpu_flash_attention", None)
    monkeypatch.setattr(cache, "_attention", cache.attention_by_products)
    monkeypatch.setattr(varlen, "kernel_disabled_reason", lambda *_: "as in fp32")
    monkeypatch.setattr(slots, "PREFILL_TOKENS", 7)
    model, groups = packed(kind), groups_of(COMMON)
    assert_equal_plain(model, groups, SharedCacheSampler(model, CPU, RULES, 6).sample(groups))


@pytest.mark.parametrize("kind", ["llama", "mistral", "lfm2", "bloom", "mamba"])
def test_the_padded_sampler_draws_the_same(kind, monkeypatch):
    monkeypatch.setattr(padded, "SPARE_POSITIONS", 2)
    model, groups = tiny.model(kind).eval(), groups_of(size=3)
    assert_equal_plain(model, groups, PaddedSampler(model, CPU, RULES, 8).sample(groups))


def test_shared_tokens_are_read_once_and_a_free_slot_is_filled_at_once():
    model, groups = packed("llama"), groups_of(COMMON, size=8)
    with recorded_passes(model) as passes:
        found = SharedCacheSampler(model, CPU, RULES, 8).sample(groups)
    assert passes[0] == list(range(len(COMMON)))
    # A prompt's last token is each completion's first input.
    needed = len(COMMON) + sum(len(group.prompt) - len(COMMON) - 1 for group in groups)
    needed += sum(len(each.tokens) for each in found)
    assert needed <= sum(map(len, passes)) <= 1.1 * needed
    in_batches = sum(max(len(each.tokens) for each in found[at : at + 8]) for at in range(0, len(found), 8))
    assert len(passes) < in_batches


class Replies:
    """Three turns. The second extends the text, and the third rewrites it from a place that depends on the episode."""

    def __init__(self, groups):
        self.contexts = {at: group.prompt for at, group in enumerate(each for each in groups for _ in each.seeds)}
        self.turns, self.events = {number: [] for number in self.contexts}, []

    def reply_to(self, number, completion):
        self.turns[number].append((self.contexts[number], completion))
        self.events.append(("asked", number))
        return len(self.turns[number]) < 3 and number % 5 != 4

    def next_turn(self, number):
        self.events.append(("answered", number))
        context, completion = self.turns[number][-1]
        text = context + completion.tokens
        kept = len(text) if len(self.turns[number]) == 1 else (number * 7) % len(text)
        self.contexts[number] = text[:kept] + [60 + number] * (1 + number % 3)
        return None if number == 3 else Group(self.contexts[number], [1000 + number], 6)


@pytest.mark.parametrize(
    ("kind", "sampler"), [("llama", SharedCacheSampler), ("mistral", SharedCacheSampler), ("lfm2", PaddedSampler)]
)
@pytest.mark.parametrize("size", [1, 4])
def test_later_turns_equal_new_prompts(kind, sampler, size):
    model, groups = packed(kind), groups_of(COMMON, size) + groups_of(COMMON[:-1], 1)
    dialogue = Replies(groups)
    last = sampler(model, CPU, RULES, 6).sample(groups, dialogue)
    assert last == [turns[-1][1] for turns in dialogue.turns.values()]
    assert {len(turns) for turns in dialogue.turns.values()} == {1, 3}
    for number, turns in dialogue.turns.items():
        for context, completion in turns[1:]:
            assert_equal_plain(model, [Group(context, [1000 + number], 6)], [completion])
    # Other episodes go on while the first reply is being made.
    first = next(event for event in dialogue.events if event[0] == "answered")
    assert dialogue.events.index(first) > dialogue.events.index(("asked", first[1])) + 1


def test_draws_follow_the_distribution_across_blocks():
    chances, count = torch.zeros(600), 6000
    chances[[0, 255, 256, 599]] = torch.tensor([0.5, 0.1, 0.25, 0.15])
    for seeds, drawn in ((np.arange(count), np.zeros(count, int)), (np.zeros(count), np.arange(count))):
        tokens, figures = choose(Rules(()), chances.log().repeat(count, 1), None, seeds.astype(np.uint64), drawn)
        shares = tokens.bincount(minlength=600) / count
        assert shares.tolist() == pytest.approx(chances.tolist(), abs=0.02) and not shares[chances == 0].any()
        assert torch.allclose(figures[:, 0], chances[tokens].log())
        assert torch.allclose(figures[:, 1], torch.special.entr(chances).sum())


def test_samples_follow_the_policy_within_top_p():
    model, rules = packed("llama"), Rules((), 0.2, [transformers.TopPLogitsWarper(0.8)])
    probabilities = (model(torch.tensor([[5, 6]])).logits[0, -1] / 0.2).softmax(dim=0)
    found = SharedCacheSampler(model, CPU, rules, 2000).sample([Group([5, 6], list(range(2000)), 1)])
    ranked = probabilities.sort(descending=True)
    kept = ranked.indices[ranked.values.cumsum(0) - ranked.values < 0.8]
    shares = torch.tensor([each.tokens[0] for each in found]).bincount(minlength=tiny.VOCABULARY) / len(found)
    assert len(kept) > 2 and shares[kept].sum() == pytest.approx(1)
    assert shares[kept] == pytest.approx(probabilities[kept] / probabilities[kept].sum(), abs=0.04)
    assert found[0].entropy == pytest.approx(torch.special.entr(probabilities).sum().item(), rel=1e-4)


class Traced:
    """Stands in for a CUDA graph. It too repeats the recorded operators on the recorded memory, and runs no Python."""

    captures = 0

    def __init__(self, function):
        self.function, self.graph, self.is_warm = function, None, False

    def __call__(self, *inputs):
        if not self.is_warm:
            self.is_warm = True
            return self.function(*inputs)
        if self.graph is None:
            Traced.captures += 1
            # Tracing fails if the step reads a tensor's value on the host.
            self.graph = make_fx(lambda *tensors: self.function(*tensors))(*inputs)
            self.shapes = [each.shape for each in inputs]
        assert [each.shape for each in inputs] == self.shapes
        return self.graph(*inputs)


def test_a_recorded_step_stays_right_until_the_shapes_change(monkeypatch):
    def transparent(*arguments):
        running, layers = forward._running.get()
        return running.attend(next(layers), *arguments)

    monkeypatch.setattr(forward, "_cached_attention", transparent)
    monkeypatch.setattr(slots, "Replay", Traced)
    monkeypatch.setattr(slots, "_FIRST_ROOM", 1)
    model, groups = packed("mistral", num_hidden_layers=1), groups_of(COMMON)
    assert_equal_plain(model, groups, SharedCacheSampler(model, CPU, RULES, 6, replays=True).sample(groups))
    assert 0 < Traced.captures < 10


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.exhaustive), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_one_compiled_graph_serves_all_passes(device):
    device = torch.device(device if torch.cuda.is_available() else "cpu")
    model, groups, before = packed("llama").to(device), groups_of(COMMON)[::2], graphs_compiled()
    compiled = CompiledBlocks(list(model.model.layers), device).applied
    found = SharedCacheSampler(model, device, RULES, 4, compiled, replays=device.type == "cuda").sample(groups)
    assert graphs_compiled() - before == 1
    assert_equal_plain(model.cpu(), groups, found)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", PLAIN_DECODERS)
def test_cuda_graphs_of_a_plain_decoder(kind, device, monkeypatch):
    monkeypatch.setattr(slots, "_FIRST_ROOM", 1)
    # With LongRoPE, the start-up check turns the shared cache off.
    model, groups = packed(kind, **{"rope_parameters": None} if kind == "phi3" else {}).to(device), groups_of(COMMON)
    found = SharedCacheSampler(model, device, RULES, 6, replays=device.type == "cuda").sample(groups)
    assert_equal_plain(model.cpu(), groups, found)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("llama", {}, None),
        ("lfm2", {}, "no place for the state"),
        ("phi3", {}, "rotary frequencies"),
        ("llama4_text", {}, "scales each query"),
        ("gemma2", {}, "soft cap or sinks"),
        ("gpt_oss", {}, "soft cap or sinks"),
        ("gemma2", {"attn_logit_softcapping": None}, None),
    ],
)
def test_the_check_decides_which_sampler_runs(kind, changes, reason):
    found = fast_paths(verified(tiny.model(kind, **changes))[0])["shared_cache"]
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize("precision", [{}, {"bf16": True}])
def test_a_faulty_cache_is_not_used_and_with_no_other_a_run_that_samples_is_refused(precision, monkeypatch):
    attention, update = cache._attention, padded._PreallocatedLayer.update
    monkeypatch.setattr(cache, "_attention", lambda query, key, value, *rest: attention(query, key, -value, *rest))
    model = tiny.model("llama").to(torch.bfloat16 if precision else torch.float32)
    assert "own result" in fast_paths(verified(model, reward_funcs=["regex:a"], **precision)[0])["shared_cache"]
    monkeypatch.setattr(
        padded._PreallocatedLayer, "update", lambda layer, keys, values, **_: update(layer, keys, -values)
    )
    with pytest.raises(UserError, match="With its cache"):
        verified(model, reward_funcs=["regex:a"], **precision)
