"""One side of a comparison: a forward pass that a check may have to run several times."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from ds_toolkit.checks.jitter import Jitter


class Probe:
    """A forward pass on made-up rows, which a start-up check can repeat and whose outputs are cached.

    The pass runs when its outputs are first needed, and once more for each seed of jitter (a random change to its
    rounding). The outputs are a number, or have one vector for each token or row in their last dimension.
    """

    def __init__(
        self, run: Callable[[], Tensor], outputs: Tensor | None = None, jittered_module: nn.Module | None = None
    ) -> None:
        """Store `run`, the function that runs the forward pass, and its `outputs` if it has run already.

        With a `jittered_module`, the random changes of rounding apply only to that module's output, and not to every
        matrix product of the pass.
        """
        self.run, self._jittered_module = run, jittered_module
        # The cached outputs for each seed of jitter. The key None is for the pass without jitter.
        self._outputs: dict[int | None, Tensor] = {} if outputs is None else {None: outputs.detach().float()}

    def outputs(self) -> Tensor:
        if None not in self._outputs:
            self._outputs[None] = self.run().detach().float()
        return self._outputs[None]

    def jittered(self, seed: int, uses_tf32: bool) -> Tensor:
        """Return the outputs of a pass whose rounding is changed at random."""
        if seed not in self._outputs:
            with self._applying(Jitter(seed, uses_tf32)):
                outputs = self.run()
            self._outputs[seed] = outputs.detach().float()
        return self._outputs[seed]

    def part(self, select: Callable[[Tensor], Tensor]) -> "Probe":
        """Return a probe of `select(outputs)`. It reuses this probe's passes."""
        return _Part(self, select)

    @contextmanager
    def _applying(self, jitter: Jitter) -> Iterator[None]:
        if self._jittered_module is None:
            with jitter:
                yield
        else:
            with self._jittered_module.register_forward_hook(lambda _module, _inputs, output: jitter.moved(output)):
                yield


class _Part(Probe):
    def __init__(self, whole: Probe, select: Callable[[Tensor], Tensor]) -> None:
        super().__init__(lambda: select(whole.run()))
        self._whole, self._select = whole, select

    def outputs(self) -> Tensor:
        return self._select(self._whole.outputs())

    def jittered(self, seed: int, uses_tf32: bool) -> Tensor:
        return self._select(self._whole.jittered(seed, uses_tf32))
