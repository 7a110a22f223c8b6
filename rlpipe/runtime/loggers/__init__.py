"""Copies of a run's metrics and videos, for wandb and TensorBoard."""
