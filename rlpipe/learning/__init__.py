"""Learners, their loop, and the publishing of their weights."""
