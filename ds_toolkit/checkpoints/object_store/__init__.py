"""A run's output folder in an S3 bucket. docs/object-storage.md describes the guarantees."""
