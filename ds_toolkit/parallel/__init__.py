"""Spreading one unmodified model over devices: maps, stages and tensor shards."""
