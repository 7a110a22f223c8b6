"""RLlib's algorithms as the workers of a run."""
