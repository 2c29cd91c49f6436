from dataclasses import replace

import pytest
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology

from ds_toolkit.config.defaults import choose_strategy
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS, ParallelDims
from ds_toolkit.utils import notices


@pytest.mark.parametrize("rank", [0, 5, 14, 23])
def test_ranks_are_numbered_as_deepspeed_numbers_them(rank):
    dims, grid = ParallelDims(3, 4, 2, rank), PipeModelDataParallelTopology(num_pp=4, num_mp=2, num_dp=3)
    assert (dims.stage, dims.replica, dims.shard) == tuple(grid.get_coord(rank))
    assert list(dims.data_group) in grid.get_axis_comm_lists("data") and rank in dims.data_group
    assert dims.pipeline_group in grid.get_axis_comm_lists("pipe") and rank in dims.pipeline_group


def test_stages_within_a_process_are_no_ranks():
    assert replace(PRESETS["mp"], group_size=2).dims(4, 0) == ParallelDims(2, 2, 1, 0)
    assert replace(PRESETS["mp"], group_size=2, zero_stage=0).dims(4, 0) == ParallelDims(4, 1, 1, 0)


def test_a_strategy_that_evaluation_has_no_use_for_gets_a_notice():
    with notices.held() as said:
        strategy = choose_strategy(Settings.of({"strategy": "tp", "do_train": False}), ranks=2)[1]
    assert strategy.name == "ddp" and "tp applies to training" in said[0]
