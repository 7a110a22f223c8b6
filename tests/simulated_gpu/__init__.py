"""A simulated CUDA device for a build of torch that has none. `python -m simulated_gpu MODULE ...` runs a module on it.

Its tensors hold real numbers, so runs learn on it. It keeps these rules of a real device:

- An operator refuses tensors of two devices, and a tensor on the device has no `.numpy()`.
- Whatever makes the host wait obeys `torch.cuda.set_sync_debug_mode`, and is refused during a graph's capture.
- A graph replays the captured kernels on the same memory, without the Python code around them.
- A graph's replay overwrites the results of the other graphs in its memory pool.
- A copy to the host that does not block holds rubbish until the host has waited for it.
- The device has a random generator of its own.

It has no streams that overlap, no pinned memory, no limit on memory, no cuDNN and no NCCL, and its speed means nothing.
"""
