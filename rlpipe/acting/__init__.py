"""The driver that steps a source, with its players and observers. They know nothing of Ray."""
