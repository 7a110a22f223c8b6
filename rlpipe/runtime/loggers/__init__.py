"""Sends a run's metrics and videos to wandb and TensorBoard."""
