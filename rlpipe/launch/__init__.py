"""Renders, starts and ends clusters."""
