"""Initialise one process (rank) of a run. All commands and the Python interface use this module.

Importing this module does not import torch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ds_toolkit.config import defaults
from ds_toolkit.config.deepspeed.generate import Config
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.distributed import launch
from ds_toolkit.errors import OutOfMemoryError
from ds_toolkit.report.screen import Screen
from ds_toolkit.utils import notices
from ds_toolkit.utils.out_of_memory import is_out_of_memory

if TYPE_CHECKING:
    from ds_toolkit.distributed.world import World

_TRAIN_IN_LESS = (
    "If no step ran, use --strategy zero3, zero3-offload or --lora_rank. Otherwise add --activation_checkpointing, or "
    "lower --micro_batch_tokens, or a given --per_device_train_batch_size while you keep --global_batch_size. For one "
    "long row, add --tiled_mlp --activation_offloading. None of these changes the result."
)


@dataclass(frozen=True)
class RunContext:
    """What an initialised rank works with: the settings, the strategy, the process group and the terminal."""

    settings: Settings
    strategy: Strategy
    # The DeepSpeed config, which may still hold "auto" values.
    ds_template: Config
    world: "World"
    screen: Screen
    # Receives the watchdog's message before the watchdog ends the rank. By default the message goes to standard error.
    report_hang: Callable[[str], None] | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        """Within the `with` block, print notices, explain out-of-memory errors, and watch for ranks that hang.

        If the block raises an error, the watchdog that detects hangs is left running, because `launch.fail` uses the
        watchdog.
        """
        with notices.shown(self.screen.notice), self.explaining_out_of_memory():
            launch.start_watchdog(self.world, self.settings.ddp_timeout, self.report_hang)
            yield
            launch.stop_watchdog()

    @contextmanager
    def explaining_out_of_memory(self, advice: str = _TRAIN_IN_LESS) -> Iterator[None]:
        """Replace an out-of-memory error in the `with` block with an `OutOfMemoryError` that gives `advice`."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise OutOfMemoryError(f"Rank {self.world.rank} ran out of memory. {advice}") from error


@contextmanager
def init_rank(
    settings: Settings, is_verbose: bool = True, report_hang: Callable[[str], None] | None = None
) -> Iterator[RunContext]:
    """Choose the strategy, select this rank's device, join the process group, and yield the `RunContext`.

    The `with` block runs inside `RunContext.active`, so notices are printed and hanging ranks are detected.
    """
    with notices.held():
        ranks, gpus = launch.current_rank_info().size, launch.gpus_per_rank(settings)
        settings, strategy, ds_template = defaults.choose_strategy(settings, ranks, gpus)
        world = launch.join_world(settings, strategy)
        screen = Screen(world.is_main and is_verbose, shows_bars=not settings.forwarded.get("disable_tqdm"))
        context = RunContext(settings, strategy, ds_template, world, screen, report_hang)
        with context.active():
            # Imported only now, because these modules import torch.
            from ds_toolkit.compat.startup import drop_accelerate_settings, quiet_libraries
            from ds_toolkit.setup.gpu_setup import set_up_gpu

            quiet_libraries(world.is_main)
            drop_accelerate_settings()
            if world.device.type == "cuda":
                set_up_gpu(settings, world)
            yield context
