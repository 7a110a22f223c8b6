"""The trial, and the runtimes that its workers run on: inline, Ray and Redis."""
