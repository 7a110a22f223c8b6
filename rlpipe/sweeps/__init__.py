"""Many trials as one Tune experiment."""
