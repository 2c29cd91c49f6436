"""Run `ds-toolkit doctor`."""

from dataclasses import replace

from ds_toolkit.cli.flags import read_settings
from ds_toolkit.cli.train import as_json, on_ranks
from ds_toolkit.config.facts import Fact
from ds_toolkit.config.settings import flags_with
from ds_toolkit.distributed import launch
from ds_toolkit.errors import UserError
from ds_toolkit.utils import torch_environment


def doctor(arguments: list[str]) -> int:
    settings, wants_json = read_settings("doctor", arguments)
    has_job = bool(settings.given.difference(flags_with(Fact.MACHINE)))
    if settings.do_train is False or (settings.validation_file and not settings.has_training_rows):
        raise UserError("`doctor` times training steps. Give --train_file, and drop --do_train false.")
    torch_environment.set_defaults()
    from ds_toolkit.distributed import rank_device
    from ds_toolkit.utils import hardware

    if rank_device.unusable_gpu_reason() and not settings.use_cpu:
        # Go on with the CPU, because the rest of the machine is still worth checking. The report names the GPU's fault.
        settings, arguments = replace(settings, use_cpu=True), [*arguments, "--use_cpu"]
    if not (has_job or settings.devices or launch.launcher_rank_info()):
        count = (0 if settings.use_cpu else len(hardware.visible_gpus())) or min(2, hardware.usable_cores())
        settings = replace(settings, devices=count)
    show = as_json if wants_json else None
    return on_ranks("doctor", arguments, settings, show, "ds_toolkit.doctor.examine:examine", has_job=has_job)
