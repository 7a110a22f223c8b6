"""The run folder, its checkpoints and their migration, on a disk or in a bucket."""
