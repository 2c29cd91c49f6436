"""Simulate one optimizer step on one device, to find its peak memory."""

from collections.abc import Iterator

from ds_toolkit.planner.memory_models.base import GRADIENT_WIDTH, MemoryModel, Sampling, Setup, Teacher, pinned_excess
from ds_toolkit.planner.memory_models.zero3 import Zero3
from ds_toolkit.planner.memory_models.zero12 import Zero12
from ds_toolkit.planner.tracing.shapes import Shape, shape_of
from ds_toolkit.planner.tracing.timeline import Moment, Share, Timeline

# The parts of the tally that the entries of `SpanCost.net` and `SpanCost.high` belong to.
_PASS_PARTS = ("activations", "loss", "gradients")


def simulate_step(
    timeline: Timeline, share: Share, setup: Setup, shapes: list[Shape], replica: int, in_flight: int, has_stepped: bool
) -> MemoryModel:
    """Simulate one optimizer step on one device, and return the `MemoryModel` that has counted the step's memory.

    `in_flight` is the number of micro-batches that run their forward pass before the first backward pass starts.
    """
    memory = (MemoryModel, Zero12, Zero12, Zero3)[setup.strategy.zero_stage](setup, share, replica, has_stepped)
    tally = memory.tally
    memory.defers_reduction = setup.coalesces and len(shapes) > 1
    tally.add("buffers", timeline.trace.buffer_bytes)
    if setup.teacher:
        _add_teacher(memory, setup, setup.teacher)
    if setup.sampling:
        _add_sampling(memory, timeline, share, setup.sampling)
    if setup.offloads_activations:
        inputs = [timeline.costs(shapes[0])[moment.span].crossing_bytes for moment in share.forward]
        memory.host_bytes += in_flight * setup.recomputed_share * (sum(inputs) + pinned_excess(setup, inputs))
    # The prefix cache holds keys and values, and their gradients in fp32. Unless a block is recomputed, it also saves a
    # copy of the keys and values for each micro-batch. The prefixes' own pass needs only the gradients.
    cached = shapes[-1].tokens * setup.cached_elements if shapes[-1].is_prefix_pass else 0
    width = 2 if setup.autocasts else memory.width
    copies = 1 + (0 if timeline.trace.is_selective else 1 - setup.recomputed_share)
    tally.add("activations", cached * (copies * width + GRADIENT_WIDTH))
    if shapes[-1].is_prefix_pass:
        tally.add("activations", len(shapes[-1].own_lengths) * setup.state_elements * 2 * GRADIENT_WIDTH)
    # Micro-batches come largest first, and everything that accumulates is allocated by the second backward pass. Of the
    # later micro-batches, only three can raise the peak: those with the largest loss and attention, and the last one.
    rest = shapes[in_flight + 1 :]
    notable = (
        [max(rest, key=lambda shape: shape.items), max(rest, key=lambda shape: shape.rows * shape.square), rest[-1]]
        if rest
        else []
    )
    shapes = shapes[: in_flight + 1] + sorted(dict.fromkeys(notable), key=lambda shape: shape.is_prefix_pass)
    uses_pipeline_engine = setup.strategy.has_stages and not setup.strategy.is_in_process
    if uses_pipeline_engine:
        # DeepSpeed's pipeline engine keeps a receive buffer for each neighbouring stage.
        ends = (block for block in (share.entry, share.exit) if block is not None)
        tally.add("buffers", sum(max(timeline.crossing_bytes(shape, block) for shape in shapes) for block in ends))
    # The bytes that each micro-batch holds now, for each of `_PASS_PARTS`.
    held = [dict.fromkeys(_PASS_PARTS, 0.0) for _ in shapes]

    def replay(moments: list[Moment], number: int, offset: int) -> None:
        costs = timeline.costs(shapes[number])
        for position, moment in enumerate(moments, offset):
            if moment.weight in share.weights:
                memory.use(moment.weight, position)
                if moment.event == "gradient":
                    memory.gradient(moment.weight)
            high = costs[moment.span].high
            if tally.total + sum(high) > tally.peak:
                tally.peak = tally.total + sum(high)
                tally.at_peak = tally.held | {
                    part: tally.held[part] + size for part, size in zip(_PASS_PARTS, high, strict=True)
                }
            for part, size in zip(_PASS_PARTS, costs[moment.span].net, strict=True):
                if size:
                    held[number][part] += size
                    tally.held[part] += size
                    tally.total += size

    def hold_boundary(block: int | None, number: int, copies: int) -> None:
        """Count the memory of the activations that one pipeline stage sends to the next, for micro-batch `number`.

        `block` is the index of the transformer block that receives the activations. `copies` is how many copies of the
        activations this device keeps.
        """
        if block is not None:
            size = copies * timeline.crossing_bytes(shapes[number], block)
            held[number]["activations"] += size
            tally.add("activations", size)

    for is_forward, number in _pass_order(len(shapes), in_flight):
        memory.is_last_micro_batch = number == len(shapes) - 1
        if is_forward:
            if shapes[number].is_prefix_pass:
                tally.add("activations", -cached * ((copies - 1) * width + GRADIENT_WIDTH))
            memory.begin_forward()
            # The pipeline engine copies the tensors that it receives, and copies them again for the forward pass. It
            # also packs the tensors that it sends into one new tensor.
            hold_boundary(share.entry, number, 2 if uses_pipeline_engine else 1)
            replay(share.forward, number, 0)
            hold_boundary(share.exit, number, 1 if uses_pipeline_engine else 0)
        else:
            hold_boundary(share.exit, number, 0 if uses_pipeline_engine else 1)
            replay(share.backward, number, len(share.forward))
            for part, size in held[number].items():
                tally.add(part, -size)
            memory.end_backward()
    if uses_pipeline_engine and share.exit is None:
        # The last stage still holds the tensor that it received last, and that tensor's gradient.
        hold_boundary(share.entry, -1, 2)
    tally.add("activations", -cached * width)
    memory.step()
    return memory


def _add_teacher(memory: MemoryModel, setup: Setup, teacher: Teacher) -> None:
    """Add the weights of distillation's teacher model to the simulated memory of a device.

    Under ZeRO-3 the weights are sharded, and are gathered for the teacher's forward pass. The teacher's output head
    stays gathered for the whole step.
    """
    strategy, tally = setup.strategy, memory.tally
    if not strategy.shards_parameters:
        tally.add("parameters", teacher.weight_bytes / strategy.stage_count)
        return
    shard = teacher.weight_bytes / setup.replicas
    if strategy.offload_parameters == "none":
        tally.add("parameters", shard)
    else:
        memory.host_bytes += shard
    tally.add_temporary(
        "parameters", min(teacher.weight_bytes, setup.size("stage3_max_live_parameters") * memory.width)
    )
    tally.add("parameters", teacher.head_bytes)


def _add_sampling(memory: MemoryModel, timeline: Timeline, share: Share, sampling: Sampling) -> None:
    """Add what GRPO needs for sampling and scoring completions to the simulated memory of a device.

    The key-value cache exists only during sampling, and is counted as activations. The reward models and the reference
    model's weights also stay in memory during the optimizer step.
    """
    setup, tally = memory.setup, memory.tally
    shards = setup.replicas if setup.strategy.shards_parameters else 1
    reference = memory.trained_elements * memory.width / shards if sampling.keeps_start else 0
    is_offloaded = setup.strategy.offload_parameters != "none"
    memory.host_bytes += reference if is_offloaded else 0
    tally.add("parameters", sampling.reward_model_bytes + (0 if is_offloaded else reference))
    # Autocast keeps a half-precision copy of each trained weight.
    weights = 2.0 * memory.trained_elements if setup.autocasts else 0
    if shards > 1 or (is_offloaded and setup.on_gpus):
        is_whole = setup.samples_whole(sum(memory.elements.values()))
        weights = sum(memory.bytes.values()) if is_whole else 2 * max(memory.bytes.values())
    tally.add("parameters", weights)
    # Without gradients, a block peaks at about half of the activations that it would save for a backward pass.
    costs = timeline.costs(shape_of(sampling.as_rows(sampling.prefill_tokens), 0, timeline.trace.packs))
    block = sum(costs[moment.span].net[0] for moment in share.forward if moment.block == len(timeline.blocks) // 2)
    tally.add_temporary(
        "activations", max(sampling.prompt_cache_bytes + block / 2, sampling.cache_bytes + sampling.score_bytes)
    )
    tally.add("parameters", -weights)


def _pass_order(count: int, in_flight: int) -> Iterator[tuple[bool, int]]:
    """Yield the passes of a pipeline's one-forward-one-backward (1F1B) schedule, in order.

    Each pass is a pair: whether the pass is a forward pass, and the index of its micro-batch.
    """
    for number in range(count + in_flight - 1):
        if number < count:
            yield True, number
        if number >= in_flight - 1:
            yield False, number - in_flight + 1
