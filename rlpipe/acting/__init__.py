"""The driver that steps a source, with its players and observers. None of them depends on Ray."""
