"""Storage, sampling and rate limiting."""
