"""The Hydra config tree. It ships in the wheel as `rlpipe.conf`."""
