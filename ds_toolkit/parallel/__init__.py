"""Spread an unmodified model over devices: device maps, pipeline stages, tensor shards and expert shards."""
