"""Decides whether two forward passes compute the same outputs, in any precision.

Outputs that agree within a tight fp32 tolerance always count as equal. In an fp32 run, that is the only test.

In bf16, fp16 and TF32, a larger difference may be mere rounding, so one of two further tests follows. Passes with the
same tensor shapes are rerun so that they round identically, and must then meet the fp32 tolerance. Passes with
different shapes are allowed to differ by the model's rounding noise. That noise is measured by repeating a pass with
random changes to its rounding ("jitter").

No check runs a backward pass.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ds_toolkit.checks.rounding import Jitter, Routing
from ds_toolkit.config.settings import Settings
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError

# Whether the found outputs are as close to the expected ones as fp32 requires.
Closeness = Callable[[Tensor, Tensor], bool]
FP32_TOLERANCE = 1e-4
# The largest allowed difference, as a multiple of the noise. docs/checks.md has the measurements behind it.
NOISE_MARGIN = 2.0
# If the outputs have fewer numbers than this, as a loss has, one pass is too little to measure their noise.
_FEW_NUMBERS = 32
# The minimum and maximum count of jittered passes, for large outputs and for outputs of few numbers.
_PASSES, _PASSES_FOR_FEW = (2, 4), (3, 8)
# The number of times that both passes must reproduce their outputs exactly before a difference between them counts.
# Otherwise the difference may come from a non-deterministic device.
_REPEATS = 4


class Probe:
    """Wraps a forward pass that a start-up check may need several times, and caches the outputs.

    The pass must return one tensor. That tensor is either a scalar such as a loss, or has one vector for each token or
    row, such as hidden states of shape (tokens, width).
    """

    def __init__(
        self, run: Callable[[], Tensor], outputs: Tensor | None = None, jittered_module: nn.Module | None = None
    ) -> None:
        """Store `run`, a function that runs the forward pass. If the caller already has its result, that is `outputs`.

        To measure rounding noise, the checks rerun the pass with small random errors added to every matrix product. If
        `jittered_module` is given, the errors are added only to that module's output.
        """
        self.run, self._jittered_module = run, jittered_module
        # The cached outputs for each seed of jitter. The key None is for the pass without jitter.
        self._outputs: dict[int | None, Tensor] = {} if outputs is None else {None: outputs.detach().float()}

    def outputs(self, jitter: Jitter | None = None) -> Tensor:
        """Return the outputs of the forward pass. If `jitter` is given, it changes the pass's rounding at random."""
        seed = jitter.seed if jitter else None
        if seed not in self._outputs:
            with self._applying(jitter) if jitter else nullcontext():
                self._outputs[seed] = self.run().detach().float()
        return self._outputs[seed]

    def part(self, select: Callable[[Tensor], Tensor]) -> "Probe":
        """Return a `Probe` whose outputs are `select` applied to this probe's outputs. Both probes share one cache."""
        return _Part(self, select)

    def _applying(self, jitter: Jitter) -> AbstractContextManager[object]:
        if self._jittered_module is None:
            return jitter
        return self._jittered_module.register_forward_hook(lambda _module, _inputs, output: jitter.moved(output))


class _Part(Probe):
    def __init__(self, whole: Probe, select: Callable[[Tensor], Tensor]) -> None:
        super().__init__(lambda: select(whole.run()))
        self._whole, self._select = whole, select

    def outputs(self, jitter: Jitter | None = None) -> Tensor:
        return self._select(self._whole.outputs(jitter))


def is_close(found: Tensor, expected: Tensor) -> bool:
    """Whether the relative L2 error is within fp32's tolerance. The result is false if either tensor has a NaN."""
    return bool((found - expected).norm() <= FP32_TOLERANCE * expected.norm())


@dataclass(frozen=True)
class Comparison:
    """Compares the outputs of two forward passes, allowing for the rounding error of the run's precision.

    The methods run collectives, so all ranks of `world` must make the same calls.
    """

    settings: Settings
    # None for a model that this process runs alone.
    world: World | None = None

    def is_independent(self, first: Probe, second: Probe) -> bool:
        """Whether two forward passes with equal shapes, but some different input tokens, give the same outputs.

        If they do, the compared outputs do not depend on the tokens that differ.
        """
        if not self.settings.is_rounded_coarsely:
            return is_close(first.outputs(), second.outputs())
        self._require_no_overflow(first.outputs(), second.outputs())
        if self.on_all_ranks(is_close(first.outputs(), second.outputs())):
            return True
        with Routing() as routing:
            expected = first.run().float()
        with Routing(routing) as repeated:
            found = second.run().float()
        if self.on_all_ranks(is_close(found, expected)):
            return self.on_all_ranks(not repeated.may_hide_dependence) or self.agree(second, first)
        ran_same_kernels = self.on_all_ranks(repeated.sizes == routing.sizes)
        if ran_same_kernels and self._repeats(first, expected, routing) and self._repeats(second, found, routing):
            return False
        # Fall back to a comparison within the rounding noise, because the model routes tokens without `topk`, or the
        # device does not give the same result twice.
        return self.agree(second, first)

    def agree(
        self, found: Probe, expected: Probe, closeness: Closeness = is_close, quantile: float | None = None
    ) -> bool:
        """Whether the outputs of the forward passes `found` and `expected` differ by no more than rounding explains.

        The function `closeness` is tried first, and in an fp32 run it alone decides. In a lower precision, outputs that
        fail `closeness` still agree if their difference is about as small as the model's measured rounding noise.

        The difference and the noise are measured per token, and each is reduced to its root mean square. If `quantile`
        is given, that quantile is used instead: 0.5 compares the medians.
        """
        expected_runs, found_runs = [expected.outputs()], [found.outputs()]
        if not self.settings.is_rounded_coarsely:
            return closeness(found_runs[0], expected_runs[0])
        self._require_no_overflow(expected_runs[0])
        if self.on_all_ranks(closeness(found_runs[0], expected_runs[0])):
            return True
        least, most = _PASSES_FOR_FEW if expected_runs[0].numel() < _FEW_NUMBERS else _PASSES
        uses_tf32 = bool(self.settings.forwarded.get("tf32"))
        for count in range(1, most + 1):
            expected_runs.append(expected.outputs(Jitter(count, uses_tf32)))
            self._require_no_overflow(expected_runs[-1])
            if count > least:
                # Rounding may have sent a token to another expert. So jitter both passes, to find a pair of runs that
                # route the token alike.
                found_runs.append(found.outputs(Jitter(-count, uses_tf32)))
            if count >= least and self.on_all_ranks(noise_ratio(found_runs, expected_runs, quantile) <= NOISE_MARGIN):
                return True
        return False

    def _repeats(self, probe: Probe, outputs: Tensor, routing: Routing) -> bool:
        """Whether a forward pass is deterministic: several reruns of `probe` must all give `outputs`, bit for bit.

        In a mixture of experts, each rerun is forced to choose the experts that `routing` recorded.
        """
        for _ in range(_REPEATS):
            with Routing(routing):
                again = probe.run().float()
            if not self.on_all_ranks(torch.allclose(again, outputs, rtol=0, atol=0, equal_nan=True)):
                return False
        return True

    def _require_no_overflow(self, *outputs: Tensor) -> None:
        if self.settings.fp16 and not self.on_all_ranks(all(output.isfinite().all() for output in outputs)):
            raise UserError(
                "The model's outputs are not finite before any training. It overflows fp16; run without --fp16."
            )

    def on_all_ranks(self, holds: bool) -> bool:
        """Whether a condition holds on all ranks.

        All ranks must take the same branch afterwards, because they run their forward passes together.
        """
        return not self.world.maximum(not holds) if self.world else holds


def noise_ratio(found_runs: list[Tensor], expected_runs: list[Tensor], quantile: float | None = None) -> float:
    """Return the difference between the found and the expected outputs, as a multiple of the rounding noise.

    Each list starts with the outputs of an ordinary forward pass. The later entries come from reruns whose rounding was
    changed at random. The noise is how far the reruns in `expected_runs` are from that list's first entry. The
    difference is measured for each token, between the two runs (one from each list) that are closest on that token.
    """
    plain, *jittered = expected_runs
    difference = torch.stack([_distances(one, other) for one in found_runs for other in expected_runs]).amin(dim=0)
    moves = torch.stack([_distances(run, plain) for run in jittered])
    # Take the median, because it ignores the runs in which a token changed experts. For an output of few numbers, take
    # the root mean square instead, because jitter may leave such an output unchanged by chance.
    noise = moves.square().mean(dim=0).sqrt() if plain.numel() < _FEW_NUMBERS else moves.median(dim=0).values
    return float(_size(difference, quantile) / _size(noise, quantile).clamp(min=torch.finfo(torch.float32).tiny))


def _distances(first: Tensor, second: Tensor) -> Tensor:
    """Return the L2 distance between the two tensors' vectors for each token, as a flat tensor on the CPU."""
    distances: Tensor = torch.atleast_1d(first - second).norm(dim=-1)
    return distances.flatten().cpu()


def _size(distances: Tensor, quantile: float | None) -> Tensor:
    return distances.square().mean().sqrt() if quantile is None else distances.quantile(quantile)
