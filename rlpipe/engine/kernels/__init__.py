"""The native kernels. Each function adds the steps of one kind of operation to a plan."""
