"""The Redis transport."""
