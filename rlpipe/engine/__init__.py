"""Speeds up networks by recording their operators and replaying them as native kernels, and checks the results."""
