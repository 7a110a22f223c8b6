"""Hyperparameter sweeps, which run many trials as one Ray Tune experiment."""
