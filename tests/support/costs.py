"""Show that an option which changes only a run's cost did change it.

A run equals plain PyTorch just as well when such an option does nothing. So each rank notes what torch and DeepSpeed
really do, and the test reads those notes. The notes do not depend on the toolkit's own code or records.
"""

import json
import os
import tempfile
from collections import Counter
from functools import cache, partial
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves
from transformers.modeling_layers import GradientCheckpointingLayer

from tests.support.ranks import toolkit

_OPTIONS = ("activation_checkpointing", "activation_offloading", "tiled_mlp", "coalesce_grad_reduction")
_REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter_tensor")
# A reduction of fewer numbers than this is of losses, norms or a router's counts, and not of gradients.
_SMALLEST_BUCKET = 256
_MLP_NAMES = ("mlp", "DenseReluDense")


def train(**values):
    """Run `train`, require success, and require that each option in `values` that saves memory or traffic took effect.

    Hooks on modules would break the graphs of --torch_compile, so a compiled run cannot be checked.
    """
    if not any(map(values.get, _OPTIONS)):
        return toolkit("train", **values).succeeded()
    assert not values.get("torch_compile")
    with tempfile.TemporaryDirectory() as folder:
        result = toolkit("train", inject=partial(_watch, Path(folder)), **values).succeeded()
        ranks = [path.read_text().splitlines() for path in Path(folder).iterdir()]
    assert len(ranks) == values.get("ranks", 1)
    for events in ranks:
        if values.get("activation_checkpointing") or values.get("activation_offloading"):
            options = json.loads(values.get("activation_checkpointing_kwargs", "{}"))
            blocks = _numbers(events, "block")
            assert blocks and _numbers(events, "recomputed") == blocks[:: options.get("every_n_layers", 1)]
        if values.get("activation_offloading"):
            assert "offloaded" in events
        if values.get("tiled_mlp"):
            assert _numbers(events, "tiled") == _numbers(events, "block") != []
        if values.get("coalesce_grad_reduction"):
            _assert_one_exchange_a_step(events)
    return result


def _numbers(events, kind):
    return sorted({int(event.split()[1]) for event in events if event.startswith(f"{kind} ")})


def _assert_one_exchange_a_step(events):
    """An exchange is all the gradient reductions between one backward pass and the next."""
    trace = " ".join(event for event in events if event in ("backward", "reduction", "update"))
    # The start-up checks run passes of their own before the first update.
    steps = trace.split("update")[1:-1]
    assert max(step.count("backward") for step in steps) > 1, "no step has several micro-batches"
    assert [step.count("backward reduction") for step in steps] == [1] * len(steps)


def _watch(folder):
    descriptor = os.open(folder / os.environ.get("RANK", "0"), os.O_WRONLY | os.O_CREAT)

    def note(event):
        os.write(descriptor, f"{event}\n".encode())

    @cache
    def watch_the_model():
        _watch_blocks(note)
        _watch_saved_tensors(note)

    _watch_deepspeed(note)
    # Not before the first update, since the start-up checks run other copies of the model, with other options.
    register_optimizer_step_post_hook(lambda *_: watch_the_model())


def _watch_saved_tensors(note):
    """Note when autograd keeps a copy of a tensor in place of the tensor. That is offloading, on a CPU rank."""
    hooks = torch.autograd.graph.saved_tensors_hooks
    initialise = hooks.__init__

    def watched_pack(pack, tensor):
        packed = pack(tensor)
        kept = [leaf for leaf in tree_leaves(packed) if torch.is_tensor(leaf)]
        if any(leaf.data_ptr() != tensor.data_ptr() for leaf in kept):
            note("offloaded")
        return packed

    hooks.__init__ = lambda self, pack, unpack: initialise(self, partial(watched_pack, pack), unpack)


def _before(owner, name, action):
    original = getattr(owner, name)

    def watched(*arguments, **options):
        action(*arguments, *options.values())
        return original(*arguments, **options)

    setattr(owner, name, watched)


def _watch_deepspeed(note):
    from deepspeed import DeepSpeedEngine
    from deepspeed.comm.torch import TorchBackend

    def note_reduction(*arguments):
        if any(torch.is_tensor(value) and value.numel() >= _SMALLEST_BUCKET for value in arguments):
            note("reduction")

    for name in _REDUCTIONS:
        _before(TorchBackend, name, note_reduction)
    _before(DeepSpeedEngine, "backward", lambda *_: note("backward"))
    _before(DeepSpeedEngine, "step", lambda *_: note("update"))


def _watch_blocks(note):
    """Number the transformer blocks that train, and note which are recomputed and which run their MLP in slices."""
    blocks, attentions, mlp_layers, calls = {}, {}, {}, Counter()

    def register(block):
        number = blocks[block] = len(blocks)
        note(f"block {number}")
        for name, module in block.named_modules():
            if any(kind in type(module).__name__ for kind in ("Attention", "DeltaNet", "Mamba")):
                attentions[module] = number
            elif name.rpartition(".")[2] in _MLP_NAMES:
                mlp_layers[next(module.children())] = number

    def before_forward(module, _inputs):
        if not (module.training and torch.is_grad_enabled()):
            return
        is_in_backward = torch._C._current_graph_task_id() != -1
        if isinstance(module, GradientCheckpointingLayer):
            calls.clear()
            if module not in blocks:
                register(module)
        elif module in attentions and is_in_backward:
            note(f"recomputed {attentions[module]}")
        elif module in mlp_layers and not is_in_backward:
            calls[module] += 1
            if calls[module] == 2:
                note(f"tiled {mlp_layers[module]}")

    torch.nn.modules.module.register_module_forward_pre_hook(before_forward)
