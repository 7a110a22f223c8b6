"""The run folder and the trial that fills it."""
