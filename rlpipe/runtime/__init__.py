"""The trial, and the runtimes that carry its workers: inline, Ray and Redis."""
