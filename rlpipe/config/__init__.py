"""Turns the user's overrides into a job that has been checked, and sized for its environment and its machine."""
