"""One file for each algorithm: settings, exploration and loss."""
