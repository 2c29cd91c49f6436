"""The training tasks, such as supervised fine-tuning, classification and DPO.

A task combines an encoder (records to tokens), a collator (rows to a batch) and an objective (a batch to a loss). Task
code does not depend on the parallelism strategy.
"""
