"""What makes networks fast without changing their results: recording, native kernels, and the checks on them."""
