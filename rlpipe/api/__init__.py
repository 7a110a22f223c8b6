"""What Python programs call: train, resume, sweeps and the Tune trainable."""
