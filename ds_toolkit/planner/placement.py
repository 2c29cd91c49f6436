"""Where a job's blocks go. A run and its plan both ask here, so that they agree."""

from ds_toolkit.config.parallelism import read_device_map
from ds_toolkit.errors import UserError
from ds_toolkit.models.inspect.anatomy import Anatomy, TypicalRow, trace_anatomy
from ds_toolkit.parallel.device_map import Footprint, Placement, automatic_placement, explicit_placement
from ds_toolkit.planner.cluster import Cluster
from ds_toolkit.train.job import Job

# With the scales. Embeddings and the head are wider, which the plan itself counts.
_FOUR_BIT_WIDTH = 0.52


def anatomy_of(job: Job) -> Anatomy:
    source, target = job.rows.sizes().mean(axis=0).tolist()
    return trace_anatomy(job.meta_model(), TypicalRow(source, target, float(job.rows.learnt().mean())))


def capacities(job: Job, cluster: Cluster) -> list[int]:
    """The memory of each stage's smallest device.

    Devices are numbered stage by stage, within each node if a process has all stages. Without stages all are one.
    """
    stages = job.strategy.stage_count
    sizes = [min(each.memory_bytes, job.settings.memory_limit_bytes or each.memory_bytes) for each in cluster.devices]
    # The nodes are alike.
    nodes = cluster.nodes if job.strategy.is_in_process else 1
    per_stage = job.dims.data // nodes if stages > 1 else job.world.size
    return [min(sizes[stage * per_stage :][:per_stage]) for stage in range(stages)]


def _micro_batch_tokens(job: Job) -> int:
    """About the tokens of the job's largest micro-batch, which may be far from its budget."""
    longest_row = job.task.sequences_per_row * sum(job.rows.longest())
    tokens = job.most_tokens(job.rows, training=job.train is not None)
    if job.train is not None:
        # A step is divided among the replicas, and a pipeline cuts its share into many micro-batches.
        micro_batches = job.dims.data * job.strategy.least_micro_batches
        tokens = min(tokens, -(-job.step_order().global_batch_size // micro_batches) * longest_row)
    return max(tokens, longest_row)


def choose_placement(job: Job, anatomy: Anatomy, cluster: Cluster) -> Placement:
    settings, strategy = job.settings, job.strategy
    if settings.device_map:
        placement = explicit_placement(anatomy, read_device_map(settings.device_map), strategy.group_size)
        order = [device for device, _ in placement.runs()]
        if not strategy.is_in_process and order != list(range(strategy.group_size)):
            raise UserError(
                f"This map visits the devices in the order {order}, which takes one process on GPUs. Where stages are "
                "ranks, number the runs of layers 0, 1, 2, ... as they run, with one rank for each."
            )
        return placement
    width = 4 if settings.precision == "fp32" else 2
    trains_all = settings.do_train and not job.has_adapter
    keeping = 1 - 1 / settings.recomputed_every if settings.recomputes else 1
    footprint = Footprint(
        bytes_per_weight=16 if trains_all else _FOUR_BIT_WIDTH if job.source.quantisation else width,
        bytes_per_activation=width,
        tokens=_micro_batch_tokens(job),
        is_pipelined=strategy.is_pipelined,
        keeping=keeping if settings.do_train else 0,
    )
    return automatic_placement(anatomy, capacities(job, cluster), footprint)
