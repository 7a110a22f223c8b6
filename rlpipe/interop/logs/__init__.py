"""From a table of logged steps to episodes, for `rlpipe import`. Nothing here loads torch or Ray."""
