"""Predict the memory that DDP and ZeRO allocate, in addition to the tensors of the forward and backward pass.

Each strategy has a `MemoryModel` class, which follows the source code of DeepSpeed or DDP. `planner.memory` calls that
class's methods for each event of a step, such as a gradient becoming ready. The methods count the bytes that are in use
for parameters, gradients, optimizer state and buffers.
"""
