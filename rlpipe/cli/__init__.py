"""Commands, config composition and the console."""
