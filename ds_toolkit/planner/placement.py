"""Assign a model's transformer blocks to pipeline stages.

Training and `ds-toolkit plan` both use this module, so that the plan predicts the assignment that training will use.
"""

from ds_toolkit.config.parallelism import read_device_map
from ds_toolkit.errors import UserError
from ds_toolkit.models.inspect.anatomy import Anatomy, TypicalRow, trace_anatomy
from ds_toolkit.parallel.device_map import Footprint, Placement, automatic_placement, explicit_placement
from ds_toolkit.planner.cluster import Cluster
from ds_toolkit.train.job import Job

# Bytes per 4-bit weight, including the scales. Embeddings and the head take more. The assignment of blocks to stages
# ignores that, and only the memory plan counts it.
_FOUR_BIT_WIDTH = 0.52
# The fraction of a block's activations that selective checkpointing keeps.
_KEPT_SELECTIVELY = 0.55


def anatomy_of(job: Job) -> Anatomy:
    """Return the model's transformer blocks, with each block's cost for a row of the job's average length.

    The costs are found by tracing the model. If the job's blocks are already assigned to pipeline stages, the trace
    that was made for that assignment is reused.
    """
    if job.placement:
        return job.placement.anatomy
    source, target = job.rows.sizes().mean(axis=0).tolist()
    return trace_anatomy(job.meta_model(), TypicalRow(source, target, float(job.rows.learnt().mean())))


def capacities(job: Job, cluster: Cluster) -> list[int]:
    """Return, for each pipeline stage, the usable bytes of memory on the smallest device that runs the stage.

    A strategy without pipeline stages counts as one stage.
    """
    stages = job.strategy.stage_count
    sizes = [
        min(device.memory_bytes, job.settings.memory_limit_bytes or device.memory_bytes) for device in cluster.devices
    ]
    # `cluster.devices` lists the first stage's devices, then the second stage's, and so on. If one process runs all
    # stages, each node is listed in that way, node after node. All nodes have the same devices, so only the first node
    # is then read.
    nodes = cluster.nodes if job.strategy.is_in_process else 1
    per_stage = job.dims.data // nodes if stages > 1 else job.world.size
    return [min(sizes[stage * per_stage :][:per_stage]) for stage in range(stages)]


def _micro_batch_tokens(job: Job) -> int:
    """Estimate how many tokens the job's largest micro-batch has.

    The result can be far below --micro_batch_tokens, because a step may have too few rows to fill a micro-batch. The
    result can also be above --micro_batch_tokens, because a very long row is never split.
    """
    longest_row = job.task.sequences_per_row * sum(job.rows.longest())
    tokens = job.most_tokens(job.rows, training=job.train is not None)
    if job.train is not None:
        # A step is divided among the replicas, and a pipeline cuts each replica's rows into many micro-batches.
        micro_batches = job.dims.data * job.strategy.least_micro_batches
        tokens = min(tokens, -(-job.step_order().global_batch_size // micro_batches) * longest_row)
    return max(tokens, longest_row)


def choose_placement(job: Job, anatomy: Anatomy, cluster: Cluster) -> Placement:
    """Assign the model's blocks to devices, as --device_map says, or else according to each device's memory."""
    settings, strategy = job.settings, job.strategy
    if settings.device_map:
        placement = explicit_placement(anatomy, read_device_map(settings.device_map), strategy.group_size)
        order = [device for device, _ in placement.runs()]
        if not strategy.is_in_process and order != list(range(strategy.group_size)):
            raise UserError(
                f"This map visits the devices in the order {order}, which takes one process on GPUs. When each stage "
                "is a separate rank, number the groups of consecutive layers 0, 1, 2, ... in the order in which they "
                "run, with one rank for each group."
            )
        return placement
    width = 4 if settings.precision == "fp32" else 2
    trains_all = settings.do_train and not job.has_adapter
    keeping = 1 - 1 / settings.recomputed_every if settings.recomputes else 1
    keeping *= _KEPT_SELECTIVELY if settings.selective_checkpointing else 1
    footprint = Footprint(
        bytes_per_weight=16 if trains_all else _FOUR_BIT_WIDTH if job.source.quantisation else width,
        bytes_per_activation=width,
        tokens=_micro_batch_tokens(job),
        is_pipelined=strategy.is_pipelined,
        keeping=keeping if settings.do_train else 0,
    )
    return automatic_placement(anatomy, capacities(job, cluster), footprint)
