"""Turns Python functions into machine code with LLVM, and runs that code on one thread or several."""
