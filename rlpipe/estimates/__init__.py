"""A saved policy's value, estimated from logged episodes without an environment."""
