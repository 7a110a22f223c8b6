"""The templates that `rlpipe launch` renders."""
