"""A step's traffic and time. The time is an estimate from a few rates, good for ranking."""

from dataclasses import dataclass, replace

from ds_toolkit.planner.cluster import Cluster, Device
from ds_toolkit.planner.memory_models import GRADIENT_WIDTH, Setup
from ds_toolkit.planner.tracing.outline import Weight
from ds_toolkit.planner.tracing.shapes import Shape, shape_of
from ds_toolkit.planner.tracing.timeline import Share, Timeline

# In seconds, as on a Zen 3 core: Python's time for an operator, and ZeRO-3's hooks on a module in a micro-batch.
_OPERATOR, _HOOKS = 10e-6, 1e-3
# The start of a collective, on GPUs and on CPUs. The latter is the mean of a tiny one between matrix products, when
# gloo's threads wait for the cores: ten times what it takes on idle ranks.
_LATENCY = {True: 30e-6, False: 3e-3}
# Assumed, in bytes a second: between a GPU and its host, of a host's memory, and of an NVMe disk.
_HOST_LINK, _HOST_MEMORY, _DISK = 12e9, 100e9, 3e9
# Adam reads a weight, a gradient and two moments, and writes three. ZeRO adds copies: for the norm, in and out.
_UPDATE_BYTES, _ZERO_UPDATE_BYTES = 28, 64


@dataclass(frozen=True)
class StepCost:
    """A step's estimated time and traffic."""

    seconds: float
    # By all ranks together.
    sent_bytes: float


def step_cost(
    timeline: Timeline, shares: list[Share], setup: Setup, shapes: list[Shape], cluster: Cluster, precision: str
) -> StepCost:
    """Estimate a step's time and traffic. `shapes` are the busiest replica's micro-batches, and `shares` its stages."""
    strategy = setup.strategy
    # Data parallelism goes by its slowest device.
    device = min(cluster.devices, key=lambda each: each.flops[precision])
    by_shape = {
        shape: [_pass_seconds(timeline, share, shape, device, precision) for share in shares] for shape in set(shapes)
    }
    passes = [by_shape[shape] for shape in shapes]
    compute = sum(map(sum, passes))
    if strategy.is_pipelined:
        # The slowest stage sets the pace, after the first micro-batch has filled the others.
        compute = sum(map(max, passes)) + sum(passes[0]) - max(passes[0])
    if setup.balances:
        # All micro-batches but the first also run forward to have their experts' tokens counted.
        counting = replace(shares[0], backward=[])
        compute += sum(
            _pass_seconds(timeline, counting, each._replace(items=0), device, precision) for each in shapes[1:]
        )
    if extra := setup.extra_passes + (setup.teacher.relative_work if setup.teacher else 0):
        # Stages take turns in these.
        forward = [replace(share, backward=[]) for share in shares]
        compute += extra * sum(
            _pass_seconds(timeline, each, shape, device, precision) for each in forward for shape in shapes
        )
    if strategy.shards_parameters:
        hooks = len(shapes) * timeline.trace.modules * _HOOKS
        compute = max(compute, hooks) if cluster.on_gpus else compute + hooks

    within = _sent_within_replica(timeline, shares, setup, shapes)
    between = [_sent_between_replicas(share, setup, len(shapes)) for share in shares]
    ring = setup.replicas * strategy.tensor_size
    exchange = max(sent / cluster.bandwidth(ring) + count * _LATENCY[cluster.on_gpus] for sent, count in between)
    if strategy.shards_parameters and not cluster.on_gpus:
        # gloo scatters by summing everything, so the half of the traffic that is gradients goes twice.
        exchange *= 1.5
    if cluster.on_gpus and not strategy.has_stages:
        # It runs beside the backward pass, about half of the time, of the micro-batches that exchange.
        hidden = compute / 2 / (1 if setup.exchanges_each_micro_batch else len(shapes))
        # A coalesced exchange starts once the last has ended.
        hidden *= not (setup.coalesces and len(shapes) > 1)
        exchange = max(exchange - hidden, exchange / 4)
    span = strategy.group_size if strategy.shards_tensors else len(cluster.devices)
    inner = within / strategy.group_size / cluster.bandwidth(span)
    update = max(_update_seconds(share, setup, len(shapes), device, cluster) for share in shares)
    shards = strategy.tensor_size
    sent = setup.replicas * (within + shards * sum(sent for sent, _ in between))
    routed, count = (_sent_around_attention if strategy.splits_tokens else _sent_to_experts)(timeline, setup, shapes)
    group = max(strategy.expert_size, strategy.sequence_size)
    routing = routed / cluster.bandwidth(group) + count * _LATENCY[cluster.on_gpus]
    if setup.offloads_activations:
        # To the host and back, on the stream that computes.
        moved = 2 * setup.recomputed_share * _block_inputs(timeline, shapes)
        compute += moved / (_HOST_LINK if cluster.on_gpus else device.memory_bandwidth)
    sampling = _sampling_cost(timeline, shares[0], setup, cluster, device, precision)
    seconds = compute + exchange + inner + update + routing + sampling.seconds
    return StepCost(seconds, sent + setup.replicas * routed + sampling.sent_bytes)


def _sampling_cost(
    timeline: Timeline, share: Share, setup: Setup, cluster: Cluster, device: Device, precision: str
) -> StepCost:
    """A step's part of a rollout in which every completion is as long as allowed."""
    if not (sampling := setup.sampling):
        return StepCost(0, 0)
    forward, (everything, _, _) = replace(share, backward=[]), _sizes(share)
    prompts = shape_of([(sampling.prompt_length, 0)] * sampling.prompts, sampling.prompts, timeline.trace.packs)
    tokens = shape_of([(1, 0)] * sampling.sequences, sampling.sequences, timeline.trace.packs)
    reading = (everything + sampling.cache_bytes) / device.memory_bandwidth
    each = _pass_seconds(timeline, forward, tokens, device, precision)
    each = max(each, reading) if device.generation else each + reading
    seconds = sampling.batches * (
        _pass_seconds(timeline, forward, prompts, device, precision) + sampling.new_tokens * each
    )
    is_whole = setup.samples_whole(sum(weight.elements for weight in share.weights.values()))
    gathers = setup.strategy.shards_parameters * (1 if is_whole else sampling.batches * sampling.new_tokens)
    sent = gathers * everything * (setup.replicas - 1)
    seconds += sent / setup.replicas / cluster.bandwidth(setup.replicas)
    return StepCost(seconds / sampling.steps, sent / sampling.steps)


def _pass_seconds(timeline: Timeline, share: Share, shape: Shape, device: Device, precision: str) -> float:
    costs, spans = timeline.costs(shape), [moment.span for moment in (*share.forward, *share.backward)]
    flops, written, operators = (
        sum(map(figures.__getitem__, spans)) for figures in (costs.flops, costs.written_bytes, costs.operators)
    )
    # What is written is read about twice.
    work = flops / device.flops[precision] + 3 * written / device.memory_bandwidth
    return max(work, operators * _OPERATOR) if device.generation else work + operators * _OPERATOR


def _sizes(share: Share) -> tuple[float, float, float]:
    """Bytes of all weights, and bytes and elements of the trained ones."""
    trained = [weight for weight in share.weights.values() if weight.is_trained]
    return (
        sum(weight.elements * weight.width for weight in share.weights.values()),
        sum(weight.elements * weight.width for weight in trained),
        sum(weight.elements for weight in trained),
    )


def _gathers(share: Share, setup: Setup, micro_batches: int) -> float:
    """Bytes of parameters for one step: what does not stay whole for a backward pass comes twice a micro-batch."""
    everything, trained, count = _sizes(share)
    if setup.gathers_once(everything * count / trained):
        return everything * (1 + (setup.balances and micro_batches > 1))
    again = max(0, everything - setup.size("stage3_max_live_parameters") * trained / count)
    return micro_batches * (everything + again) + setup.balances * (micro_batches - 1) * everything


def _sent_to_experts(timeline: Timeline, setup: Setup, shapes: list[Shape]) -> tuple[float, float]:
    """One rank's bytes and collectives of all-to-all. In each pass, tokens go to their experts and come back."""
    layers, size = sum(weight.is_divided for weight in timeline.weights) // 2, setup.strategy.expert_size
    passes = [2 + setup.recomputed_share + (setup.balances and number > 0) for number in range(len(shapes))]
    states = (
        sum(count * timeline.crossing_bytes(shape, 0) for count, shape in zip(passes, shapes, strict=True))
        if layers
        else 0
    )
    return 2 * layers * states * setup.experts_per_token * (size - 1) / size, 3 * layers * sum(passes)


def _sent_around_attention(timeline: Timeline, setup: Setup, shapes: list[Shape]) -> tuple[float, float]:
    """One rank's bytes and collectives of Ulysses. In each pass it exchanges queries, keys, values and their result."""
    size, passes = setup.strategy.sequence_size, 2 + setup.recomputed_share
    sent = passes * _block_inputs(timeline, shapes) * (2 + 2 * setup.key_share) * (size - 1) / size
    return sent, 4 * passes * len(timeline.blocks) * len(shapes)


def _block_inputs(timeline: Timeline, shapes: list[Shape]) -> float:
    """The bytes that enter all blocks in these micro-batches."""
    return len(timeline.blocks) * sum(timeline.crossing_bytes(shape, 0) for shape in shapes)


def _sent_between_replicas(share: Share, setup: Setup, micro_batches: int) -> tuple[float, float]:
    """One rank's bytes and collectives, for the weights that all replicas hold and for divided experts."""
    groups: dict[int, dict[int, Weight]] = {}
    for index, weight in share.weights.items():
        groups.setdefault(setup.holders(weight), {})[index] = weight
    rings = [
        _sent_in_ring(replace(share, weights=weights), replace(setup, replicas=holders), micro_batches)
        for holders, weights in groups.items()
    ]
    return sum(sent for sent, _ in rings), sum(count for _, count in rings)


def _sent_in_ring(share: Share, setup: Setup, micro_batches: int) -> tuple[float, float]:
    """A rank's bytes and collectives in a step. A ring sends once to gather or scatter, and twice to sum."""
    if setup.replicas == 1:
        return 0, 0
    _, trained, count = _sizes(share)
    gradients = count * setup.sent_gradient_width * (micro_batches if setup.exchanges_each_micro_batch else 1)
    if setup.strategy.shards_parameters:
        messages = in_buckets = _gathers(share, setup, micro_batches) + gradients
    else:
        # DeepSpeed's stages 1 and 2 sum whole buckets as DDP does, and then gather the new weights at once.
        messages, in_buckets = 2 * gradients + trained * setup.strategy.uses_deepspeed, gradients
    bucket = (
        setup.size("reduce_bucket_size") * setup.sent_gradient_width if setup.strategy.uses_deepspeed else 25 * 2**20
    )
    return messages * (setup.replicas - 1) / setup.replicas, 1 + in_buckets / bucket


def _sent_within_replica(timeline: Timeline, shares: list[Share], setup: Setup, shapes: list[Shape]) -> float:
    size = setup.strategy.group_size
    if setup.strategy.shards_tensors:
        # A sum of the hidden states for each sharded layer: forward for those cut by rows, backward for the others.
        layers = sum(len(weight.shape) == 2 for weight in shares[0].weights.values()) - 2
        # More than two ranks add up in fp32.
        widening = 4 / min(weight.width for weight in shares[0].weights.values()) if size > 2 else 1
        return sum(timeline.crossing_bytes(shape, 0) for shape in shapes) * widening * layers * 2 * (size - 1)
    entries = [share.entry for share in shares if share.entry]
    crossing = 2 * sum(
        shapes.count(shape) * timeline.crossing_bytes(shape, at) for shape in set(shapes) for at in entries
    )
    holders = {index: sum(index in share.weights for share in shares) for share in shares for index in share.weights}
    tied = [(timeline.weights[index], count) for index, count in holders.items() if count > 1]
    return crossing + sum(
        2 * (count - 1) * weight.elements * GRADIENT_WIDTH for weight, count in tied if weight.is_trained
    )


def _update_seconds(share: Share, setup: Setup, micro_batches: int, device: Device, cluster: Cluster) -> float:
    strategy, (_, trained, count) = setup.strategy, _sizes(share)
    if not strategy.uses_deepspeed:
        return count * _UPDATE_BYTES / device.memory_bandwidth
    own = sum(each.elements / setup.holders(each) for each in share.weights.values() if each.is_trained)
    if not strategy.offloads:
        return own * _ZERO_UPDATE_BYTES / device.memory_bandwidth
    moved = (2 * micro_batches * count * GRADIENT_WIDTH + trained) / setup.replicas
    if strategy.offload_parameters != "none":
        moved += _gathers(share, setup, micro_batches) / setup.replicas
    memory = _HOST_MEMORY / cluster.per_node if cluster.on_gpus else device.memory_bandwidth
    seconds = own * _ZERO_UPDATE_BYTES / memory + moved / (_HOST_LINK if cluster.on_gpus else memory)
    return seconds + strategy.uses_nvme * (own * _UPDATE_BYTES + moved) * cluster.per_node / _DISK
