"""Where experience comes from: copies of an environment, batched simulators, games and datasets."""
