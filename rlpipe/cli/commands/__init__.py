"""One module for each `rlpipe COMMAND`, with a `main(argv)`."""
