"""Faults and probes that a test installs inside a rank, before the rank runs the real command."""

import ctypes
import io
import itertools
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import datasets
import psutil
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ds_toolkit import run
from ds_toolkit.batching.steps import StepBuilder
from ds_toolkit.checkpoints import storage
from ds_toolkit.compat.startup import collectives_started
from ds_toolkit.data.streaming import corpus
from ds_toolkit.distributed import rank_device, signals
from ds_toolkit.ops.attention import packing
from ds_toolkit.setup import startup as trainer_builder
from ds_toolkit.tasks.parts import cross_entropy
from ds_toolkit.tasks.parts.generator import TextGenerator
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.train.evaluation.evaluator import Evaluator
from ds_toolkit.train.step.loss_scale import LossScale
from ds_toolkit.train.step.meter import Meter
from ds_toolkit.train.step.rollouts import Rollouts
from ds_toolkit.train.step.runner import StepRunner
from ds_toolkit.train.trainer import StepTrainer
from ds_toolkit.utils import hardware


def _rank():
    return int(os.environ.get("RANK", 0))


def _before(owner, name, action):
    original = getattr(owner, name)

    def injected(*arguments, **options):
        action(*arguments)
        return original(*arguments, **options)

    setattr(owner, name, injected)


def dawdle(where, ranks):
    if _rank() in ranks and where == "loader":
        _before(StepBuilder, "__getitem__", lambda *_: time.sleep(0.4))
    elif _rank() in ranks:
        _before(LoadedModel, "supervision", lambda *_: time.sleep(0.4 * torch.is_grad_enabled()))


def in_step(step, rank, action, *arguments):
    def act(trainer, *_):
        if trainer.state.global_step + 1 == step:
            # Let an earlier step's save end, so that the test knows which checkpoints exist.
            for saving in (thread for thread in threading.enumerate() if thread.name == "saving"):
                saving.join()
            action(*arguments)

    if _rank() == rank:
        _before(StepTrainer, "training_step", act)


def with_short_lease():
    from ds_toolkit.checkpoints.object_store import lease

    lease.RENEWAL_SECONDS, lease.EXPIRY_SECONDS = 1, 0.1


def in_evaluation(action, *arguments):
    """Call the action in each evaluation, after the loss is computed and before generation starts."""
    _before(Evaluator, "predictions", lambda *_: action(*arguments))


def send(*names):
    """Send these signals to the rank and its dataloader workers from another process, as a terminal would."""
    family = [os.getpid(), *(child.pid for child in psutil.Process().children())]
    for name in names:
        subprocess.run(["sh", "-c", f"kill -{name} {' '.join(map(str, family))}"], check=True)
        time.sleep(0.1)
    while not signals.requested():
        time.sleep(0.01)


def fail(error):
    raise error


def hang():
    time.sleep(100)


def together(*injections):
    for inject in injections:
        inject()


def cache_in(folder):
    datasets.config.HF_DATASETS_CACHE = folder


def die_before_sealing(step):
    if _rank() == 0:
        kill = lambda path, *_: f"checkpoint-{step}" in str(path) and os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
        _before(storage, "sync", kill)


def forbid_loading():
    _before(trainer_builder, "build_model", lambda *_: fail(AssertionError("weights were loaded")))


def die_in_batch(number):
    calls = itertools.count(1)
    _before(TextGenerator, "generate", lambda *_: next(calls) == number and os.kill(os.getpid(), signal.SIGKILL))


def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def cpus_for_gpus(count, then=None):
    """Take the code path for several GPUs in one process, with numbered CPU devices in place of the GPUs."""
    hardware.visible_gpus = lambda: [torch.device("cpu", index) for index in range(count)]
    take_device = rank_device.take_device
    rank_device.take_device = lambda settings, *place: take_device(replace(settings, use_cpu=True), *place)
    if then:
        then()


def on_own_machine(namespaces, folders=None, then=None):
    """Put each rank into its own network namespace and, with `folders`, its own working directory."""
    assert ctypes.CDLL(None).setns(os.open(f"/run/netns/{namespaces[_rank()]}", os.O_RDONLY), 0) == 0
    os.environ |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "LOCAL_SIZE": "1"}
    if folders:
        os.chdir(folders[_rank()])
    if then:
        then()


def cut_the_cable(device):
    subprocess.run(["ip", "link", "set", device, "down"], check=True)


def as_slurm_task():
    names = {"RANK": "PROCID", "WORLD_SIZE": "STEP_NUM_TASKS", "LOCAL_RANK": "LOCALID"}
    os.environ |= {f"SLURM_{theirs}": os.environ.pop(ours) for ours, theirs in names.items()}
    del os.environ["LOCAL_WORLD_SIZE"], os.environ["LOCAL_SIZE"]


def uninstall(module):
    """Make a module look uninstalled: `find_spec` finds nothing, and importing it fails."""
    sys.modules[module] = None


def count_sampling_gathers(path):
    """Writes how many collectives the first rank's engine starts while it samples."""
    gathered = Rollouts.gathered

    @contextmanager
    def counted(rollouts):
        start = collectives_started() - rollouts.job.world.host_group._get_sequence_number_for_group()
        with gathered(rollouts):
            yield
        if _rank() == 0:
            end = collectives_started() - rollouts.job.world.host_group._get_sequence_number_for_group()
            path.write_text(str(end - start))

    Rollouts.gathered = counted


def run_out_of_memory(where, rank, marker, step=3, on_strike=None):
    """Raises once in a whole run, restarts included: in this step's pass or update, or in evaluation."""
    steps, passes = [0], itertools.count(1)

    def strike(*_, **__):
        if _rank() == rank and steps[0] >= step and not os.path.exists(marker):
            open(marker, "w").close()
            if on_strike:
                on_strike()
            raise torch.OutOfMemoryError("injected")

    def begin(trainer, *_):
        steps[0] = trainer.state.global_step + 1
        if where in ("forward", "backward") and steps[0] == step and not os.path.exists(marker):
            # In the middle of the model, with some gradients already there.
            trainer.network.model.layers[-1].mlp.register_forward_hook(in_a_layer)

    def in_a_layer(_module, _inputs, output):
        if output.requires_grad and next(passes) == 1:
            strike() if where == "forward" else output.register_hook(strike)

    _before(StepTrainer, "training_step", begin)
    if where == "optimizer":
        # Once the weights have changed, which is the worst moment.
        register_optimizer_step_post_hook(strike)
    elif where == "evaluation":
        _before(LoadedModel, "supervision", lambda *_: torch.is_grad_enabled() or strike())


def count_collectives_after_error(where, marker, path):
    """The second rank runs out of memory, and writes how many collectives it starts until the run has unwound."""
    at_error, unwinding = [], run.run

    def counted(context):
        try:
            return unwinding(context)
        finally:
            if at_error:
                path.write_text(str(collectives_started() - at_error[0]))

    run_out_of_memory(where, 1, marker, on_strike=lambda: at_error.append(collectives_started()))
    run.run = counted


def without_room_for_whole_gradients():
    """A pass runs out of memory if it starts while this rank holds an earlier one's gradients whole."""

    def check(model, *_):
        if any(parameter.grad is not None for parameter in model.module.parameters()):
            raise torch.OutOfMemoryError("injected")

    _before(cross_entropy, "token_loss", check)


def with_room_for(tokens, rank=0):
    """Every pass over more tokens than this runs out of memory, but for the checks at start-up."""

    def check(model, _engine, batch, *_):
        if rank in (None, _rank()) and batch["inputs"]["input_ids"].numel() > tokens and len(batch["targets"]) > 1:
            raise torch.OutOfMemoryError("injected")

    _before(cross_entropy, "token_loss", check)


def with_room_in_steps(tokens):
    """Within training steps, every pass of the model over more tokens than this runs out of memory."""

    def check(_module, inputs):
        if is_in_step[0] and inputs[0].numel() > tokens:
            raise torch.OutOfMemoryError("injected")

    def begin(trainer, *_):
        if not is_in_step[0]:
            trainer.network.get_input_embeddings().register_forward_pre_hook(check)
        is_in_step[0] = True

    is_in_step = [False]
    without_trial()
    _before(StepTrainer, "training_step", begin)


def type_lines(*lines):
    sys.stdin = io.StringIO("".join(f"{line}\n" for line in lines))


def without_memory_count():
    """Counting tensors makes a CPU rank's first two steps several times slower."""
    Meter._open_ledger = lambda _meter: None


def without_trial():
    run.try_worst_case = lambda *_: None


def with_small_windows():
    """A stream's window then holds two or three of the tests' rows."""
    corpus.WINDOW_CHARACTERS = 1000


def as_card_before_ampere():
    """Attention takes the path of a T4, which has no variable-length kernel."""
    packing.capability_of = lambda _device: (7, 5)


def count_backward_passes(path):
    """Each rank adds a character to its file for each backward pass, once training has begun."""

    def note(*_):
        with open(f"{path}.{_rank()}", "a") as file:
            file.write(".")

    _before(StepTrainer, "training_step", lambda *_: _before(torch.autograd, "backward", note))


def overflow_in(step, where):
    """From this step on, the last rank's loss or its gradient is infinite at any loss scale."""
    weighted_loss, steps = StepRunner.weighted_loss, [0]

    def spoilt(runner, *arguments, **options):
        loss = weighted_loss(runner, *arguments, **options)
        if steps[0] < step or _rank() != runner.model.job.world.size - 1:
            return loss
        if where == "forward":
            return loss * torch.inf
        loss.register_hook(lambda gradient: gradient * torch.inf)
        return loss

    _before(StepTrainer, "training_step", lambda trainer, *_: steps.insert(0, trainer.state.global_step + 1))
    StepRunner.weighted_loss = spoilt


def start_loss_scale_at(scale, window=None):
    """For the strategies that have no DeepSpeed file to say so."""
    LossScale.from_config = lambda _block: LossScale(scale, largest=scale, window=window or LossScale.window)


def generate_at_most(count):
    _before(
        TextGenerator, "generate", lambda _, _model, rows, *__: len(rows) > count and fail(torch.OutOfMemoryError())
    )
