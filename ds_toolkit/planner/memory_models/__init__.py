"""Model what each engine allocates in addition to the forward and backward pass.

The models are written from the source code of DeepSpeed and DDP. `planner.memory` reports the events of a step to a
model in order, and the model counts the bytes that it holds for each purpose.
"""
