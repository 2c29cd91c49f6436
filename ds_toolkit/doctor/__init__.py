"""Implement `ds-toolkit doctor`: check the installation, and find out why a job is slow."""
