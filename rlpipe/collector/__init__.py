"""`rlpipe.Collector`, which collects experience for the user's own training loop."""
