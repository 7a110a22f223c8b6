"""The Ray runtime."""
