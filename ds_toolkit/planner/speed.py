"""Estimate how long an optimizer step takes, and how many bytes the ranks send during the step.

The time is computed from a few hardware speeds and bandwidths, so it is meant only for ranking strategies.
"""

from dataclasses import dataclass, replace

from ds_toolkit.planner.cluster import Cluster, Device
from ds_toolkit.planner.memory_models.base import GRADIENT_WIDTH, Setup
from ds_toolkit.planner.tracing.outline import Weight
from ds_toolkit.planner.tracing.shapes import Shape, shape_of
from ds_toolkit.planner.tracing.timeline import Share, Timeline

# Seconds on a Zen 3 core: Python's overhead per operator, and ZeRO-3's hooks per module and micro-batch.
_OPERATOR, _HOOKS = 10e-6, 1e-3
# Seconds on the host of an H100 or H200: launching one operator's kernels, and the share of that in a compiled block.
_GPU_OPERATOR, _COMPILED_GPU_SHARE = 24e-6, 0.5
# Assumed for --torch_compile: the fraction of a trace's operators and memory traffic that remains after fusion. Such a
# trace also counts the elementwise operations that the backward pass repeats.
_UNFUSED_SHARE = 0.35
# Without compilation, selective checkpointing sends about half of a pass's operators through a dispatch mode in Python.
_SELECTIVE_OVERHEAD = 2
# The latency of a collective in seconds. The CPU figure is the mean time of a tiny collective between matrix products,
# when gloo's threads have to wait for a core. That is ten times the latency on idle ranks.
_GPU_LATENCY, _CPU_LATENCY = 30e-6, 3e-3
# Assumed bandwidths in bytes per second: between a GPU and its host, of host memory, and of an NVMe disk.
_HOST_LINK, _HOST_MEMORY, _DISK = 12e9, 100e9, 3e9
# The memory traffic of the update per parameter. Adam reads the weight, the gradient and two moments, and writes three
# of those. ZeRO also makes copies: for the gradient norm, and into and out of its flat buffers.
_UPDATE_BYTES, _ZERO_UPDATE_BYTES = 28, 64


@dataclass(frozen=True)
class StepCost:
    """The estimated duration of an optimizer step, and the bytes that the ranks send during the step."""

    seconds: float
    # Summed over all ranks.
    sent_bytes: float


def step_cost(
    timeline: Timeline, shares: list[Share], setup: Setup, shapes: list[Shape], cluster: Cluster, precision: str
) -> StepCost:
    """Estimate how long an optimizer step takes, and how many bytes the ranks send during the step.

    `shapes` are the micro-batches of the data-parallel replica with the most tokens. `shares` has, for each pipeline
    stage, the part of the model on that stage.
    """
    strategy, latency = setup.strategy, _GPU_LATENCY if cluster.on_gpus else _CPU_LATENCY
    # All ranks wait for the slowest device.
    device = min(cluster.devices, key=lambda device: device.flops[precision])
    # For each micro-batch, the time on each stage.
    passes = [*zip(*(_pass_seconds(timeline, share, shapes, device, precision) for share in shares), strict=True)]
    compute: float = sum(map(sum, passes))
    if strategy.is_pipelined:
        # The slowest stage sets the pace, after the first micro-batch has passed through the other stages.
        compute = sum(map(max, passes)) + sum(passes[0]) - max(passes[0])
    forward = [replace(share, backward=[]) for share in shares]
    if setup.balances:
        # Every micro-batch but the first has an extra forward pass, which counts the tokens routed to each expert.
        without_loss = [shape._replace(items=0) for shape in shapes[1:]]
        compute += sum(_pass_seconds(timeline, forward[0], without_loss, device, precision))
    if extra := setup.extra_passes + (setup.teacher.relative_work if setup.teacher else 0):
        # These forward passes are not pipelined, so the times of all stages add up.
        compute += extra * sum(sum(_pass_seconds(timeline, share, shapes, device, precision)) for share in forward)
    if shapes[-1].is_prefix_pass:
        # An extra forward pass fills the prefix cache.
        compute += sum(sum(_pass_seconds(timeline, share, shapes[-1:], device, precision)) for share in forward)
    if strategy.shards_parameters:
        hooks = len(shapes) * timeline.trace.modules * _HOOKS
        compute = max(compute, hooks) if cluster.on_gpus else compute + hooks

    within = _sent_within_replica(timeline, shares, setup, shapes)
    between = [_sent_between_replicas(share, setup, len(shapes)) for share in shares]
    ring = setup.replicas * strategy.tensor_size
    exchange = max(sent / cluster.bandwidth(ring) + count * latency for sent, count in between)
    if strategy.shards_parameters and not cluster.on_gpus:
        # gloo implements reduce-scatter as an all-reduce. That doubles the traffic for gradients, which is half of all
        # traffic.
        exchange *= 1.5
    # A coalesced exchange starts only after the last backward pass, so it cannot overlap with computation.
    if cluster.on_gpus and not strategy.has_stages and not (setup.coalesces and len(shapes) > 1):
        # The exchange overlaps with the backward pass of each micro-batch that exchanges: about half of its time.
        hidden = compute / 2 / (1 if setup.exchanges_each_micro_batch else len(shapes))
        exchange = max(exchange - hidden, exchange / 4)
    span = strategy.group_size if strategy.shards_tensors else len(cluster.devices)
    inner = within / strategy.group_size / cluster.bandwidth(span)
    update = max(_update_seconds(share, setup, len(shapes), device, cluster) for share in shares)
    sent = setup.replicas * (within + strategy.tensor_size * sum(sent for sent, _ in between))
    routed, count = (_sent_around_attention if strategy.splits_tokens else _sent_to_experts)(timeline, setup, shapes)
    routing = routed / cluster.bandwidth(max(strategy.expert_size, strategy.sequence_size)) + count * latency
    if setup.offloads_activations:
        # Activations are copied to the host and back on the compute stream, so the copies overlap with nothing.
        moved = 2 * setup.recomputed_share * _block_inputs(timeline, shapes)
        compute += moved / (_HOST_LINK if cluster.on_gpus else device.memory_bandwidth)
    sampling = _sampling_cost(timeline, shares[0], setup, cluster, device, precision)
    seconds = compute + exchange + inner + update + routing + sampling.seconds
    return StepCost(seconds, sent + setup.replicas * routed + sampling.sent_bytes)


def _sampling_cost(
    timeline: Timeline, share: Share, setup: Setup, cluster: Cluster, device: Device, precision: str
) -> StepCost:
    """Return the time and the traffic of sampling GRPO's completions, averaged over the optimizer steps that use them.

    Every completion is assumed to have the maximum length.
    """
    if not (sampling := setup.sampling):
        return StepCost(0, 0)
    forward, (everything, _, _) = replace(share, backward=[]), _sizes(share)
    prompts = shape_of(sampling.as_rows(sampling.prompt_tokens), 1, timeline.trace.packs)
    tokens = shape_of([(1, 0)] * sampling.sequences, sampling.sequences, timeline.trace.packs)
    # A scan takes one token of each sequence, and not a whole chunk.
    tokens = tokens._replace(own_lengths=(sampling.sequences,))
    for_prompts, per_token = _pass_seconds(timeline, forward, [prompts, tokens], device, precision)
    per_token += sampling.cache_bytes / device.memory_bandwidth
    seconds = sampling.batches * (for_prompts + sampling.new_tokens * per_token)
    is_whole = setup.samples_whole(sum(weight.elements for weight in share.weights.values()))
    gathers = 1 if is_whole else sampling.batches * sampling.new_tokens
    sent = gathers * everything * (setup.replicas - 1) if setup.strategy.shards_parameters else 0
    seconds += sent / setup.replicas / cluster.bandwidth(setup.replicas)
    return StepCost(seconds / sampling.steps, sent / sampling.steps)


def _pass_seconds(timeline: Timeline, share: Share, shapes: list[Shape], device: Device, precision: str) -> list[float]:
    """Return the seconds that one pipeline stage spends computing each of these micro-batches.

    On a CPU, Python's overhead is added to the kernels' time. On a GPU the two overlap, so only the longer one counts.
    """
    # The forward and the backward pass each read all weights, however few tokens the micro-batch has.
    weight_bytes = _sizes(share)[0] * (2 if share.backward else 1)
    unfused = _UNFUSED_SHARE if timeline.trace.is_compiled else 1
    per_operator = _GPU_OPERATOR if device.generation else _OPERATOR
    if timeline.trace.is_compiled:
        per_operator *= _COMPILED_GPU_SHARE if device.generation else _UNFUSED_SHARE
    elif timeline.trace.is_selective:
        per_operator *= _SELECTIVE_OVERHEAD
    seconds = []
    for work in timeline.work([*share.forward, *share.backward], shapes):
        # Each byte that is written is also read about twice.
        moved = weight_bytes + 3 * unfused * work.written_bytes
        kernels = work.flops / device.flops[precision] + moved / device.memory_bandwidth
        overhead = work.operators * per_operator
        seconds.append(max(kernels, overhead) if device.generation else kernels + overhead)
    return seconds


def _sizes(share: Share) -> tuple[float, float, float]:
    """Return three totals for a part of the model: all weights' bytes, trained weights' bytes, and trained elements."""
    trained = [weight for weight in share.weights.values() if weight.is_trained]
    return (
        sum(weight.elements * weight.width for weight in share.weights.values()),
        sum(weight.elements * weight.width for weight in trained),
        sum(weight.elements for weight in trained),
    )


def _gathers(share: Share, setup: Setup, micro_batches: int) -> float:
    """Return the bytes of parameters that ZeRO-3 all-gathers in one step.

    A parameter that is released between the forward and the backward pass is gathered twice per micro-batch.
    """
    everything, trained, count = _sizes(share)
    # The load-balancing loss adds a forward pass for every micro-batch but the first.
    counting_passes = micro_batches - 1 if setup.balances else 0
    if setup.gathers_once(everything * count / trained):
        return 2 * everything if counting_passes else everything
    again = max(0, everything - setup.size("stage3_max_live_parameters") * trained / count)
    return micro_batches * (everything + again) + counting_passes * everything


def _sent_to_experts(timeline: Timeline, setup: Setup, shapes: list[Shape]) -> tuple[float, float]:
    """Return the bytes that one rank sends per step for expert parallelism, and the number of collectives.

    In each forward or backward pass, all-to-all collectives send the tokens to their experts and back.
    """
    paths = {weight.names[0].partition(".experts.")[0] for weight in timeline.weights if weight.is_expert_shard}
    layers, size = len(paths), setup.strategy.expert_size
    passes = [2 + setup.recomputed_share + (1 if setup.balances and number else 0) for number in range(len(shapes))]
    states = (
        sum(count * timeline.crossing_bytes(shape, 0) for count, shape in zip(passes, shapes, strict=True))
        if layers
        else 0
    )
    return 2 * layers * states * setup.experts_per_token * (size - 1) / size, 3 * layers * sum(passes)


def _sent_around_attention(timeline: Timeline, setup: Setup, shapes: list[Shape]) -> tuple[float, float]:
    """Return the bytes that one rank sends per step for Ulysses sequence parallelism, and the number of collectives.

    In each forward or backward pass, the ranks exchange the queries, the keys, the values and the attention output.
    """
    size, passes = setup.strategy.sequence_size, 2 + setup.recomputed_share
    sent = passes * _block_inputs(timeline, shapes) * (2 + 2 * setup.key_share) * (size - 1) / size
    return sent, 4 * passes * len(timeline.blocks) * len(shapes)


def _block_inputs(timeline: Timeline, shapes: list[Shape]) -> float:
    """Return the total bytes of the inputs of all transformer blocks, over the micro-batches in `shapes`."""
    return len(timeline.blocks) * sum(timeline.crossing_bytes(shape, 0) for shape in shapes)


def _sent_between_replicas(share: Share, setup: Setup, micro_batches: int) -> tuple[float, float]:
    """Return the bytes that one rank sends per step for data parallelism, and the number of collectives.

    Under expert parallelism the experts are counted separately, because fewer ranks hold a copy of each expert.
    """
    groups: dict[int, dict[int, Weight]] = {}
    for index, weight in share.weights.items():
        groups.setdefault(setup.holders(weight), {})[index] = weight
    rings = [
        _sent_in_ring(replace(share, weights=weights), replace(setup, replicas=holders), micro_batches)
        for holders, weights in groups.items()
    ]
    return sum(sent for sent, _ in rings), sum(count for _, count in rings)


def _sent_in_ring(share: Share, setup: Setup, micro_batches: int) -> tuple[float, float]:
    """Return the bytes that one rank sends per step within one data-parallel group, and the number of collectives.

    The collectives are assumed to use the ring algorithm, which sends the data once for an all-gather or a
    reduce-scatter, and twice for an all-reduce.
    """
    if setup.replicas == 1:
        return 0, 0
    _, trained, count = _sizes(share)
    gradients = count * setup.sent_gradient_width * (micro_batches if setup.exchanges_each_micro_batch else 1)
    if setup.strategy.shards_parameters:
        messages = in_buckets = _gathers(share, setup, micro_batches) + gradients
    else:
        # ZeRO-1 and ZeRO-2 all-reduce whole buckets as DDP does, and then all-gather the updated weights at once.
        messages, in_buckets = 2 * gradients + (trained if setup.strategy.uses_deepspeed else 0), gradients
    bucket = (
        setup.size("reduce_bucket_size") * setup.sent_gradient_width if setup.strategy.uses_deepspeed else 25 * 2**20
    )
    return messages * (setup.replicas - 1) / setup.replicas, 1 + in_buckets / bucket


def _sent_within_replica(timeline: Timeline, shares: list[Share], setup: Setup, shapes: list[Shape]) -> float:
    """Return the bytes sent per step between the tensor-parallel ranks or pipeline stages of one copy of the model."""
    size = setup.strategy.group_size
    if setup.strategy.shards_tensors:
        # Each sharded layer all-reduces the hidden states once: a row-parallel layer in the forward pass, and a
        # column-parallel layer in the backward pass.
        layers = sum(len(weight.shape) == 2 for weight in shares[0].weights.values()) - 2
        # With more than two ranks, the all-reduce is in fp32.
        widening = 4 / min(weight.width for weight in shares[0].weights.values()) if size > 2 else 1
        return sum(timeline.crossing_bytes(shape, 0) for shape in shapes) * widening * layers * 2 * (size - 1)
    entries = [share.entry for share in shares if share.entry]
    crossing = 2 * sum(
        shapes.count(shape) * timeline.crossing_bytes(shape, block) for shape in set(shapes) for block in entries
    )
    holders = {index: sum(index in share.weights for share in shares) for share in shares for index in share.weights}
    tied = [(timeline.weights[index], count) for index, count in holders.items() if count > 1]
    return crossing + sum(
        2 * (count - 1) * weight.elements * GRADIENT_WIDTH for weight, count in tied if weight.is_trained
    )


def _update_seconds(share: Share, setup: Setup, micro_batches: int, device: Device, cluster: Cluster) -> float:
    """Return the time of the optimizer step, including any transfers to and from the host and the disk."""
    strategy, (_, trained, count) = setup.strategy, _sizes(share)
    if not strategy.uses_deepspeed:
        return count * _UPDATE_BYTES / device.memory_bandwidth
    partition = sum(weight.elements / setup.holders(weight) for weight in share.weights.values() if weight.is_trained)
    if not strategy.offloads:
        return partition * _ZERO_UPDATE_BYTES / device.memory_bandwidth
    moved = (2 * micro_batches * count * GRADIENT_WIDTH + trained) / setup.replicas
    if strategy.offload_parameters != "none":
        moved += _gathers(share, setup, micro_batches) / setup.replicas
    memory = _HOST_MEMORY / cluster.per_node if cluster.on_gpus else device.memory_bandwidth
    seconds = partition * _ZERO_UPDATE_BYTES / memory + moved / (_HOST_LINK if cluster.on_gpus else memory)
    return seconds + (partition * _UPDATE_BYTES + moved) * cluster.per_node / _DISK if strategy.uses_nvme else seconds
