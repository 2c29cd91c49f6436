"""The building blocks that tasks share: the interfaces of objectives and predictors, and common implementations."""
