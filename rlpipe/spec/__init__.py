"""The types that all layers share, such as settings, spaces and fragments. It imports neither torch nor Ray."""
