import gc
import runpy
import sys

from simulated_gpu.patches import install

install()
gc.freeze()  # or every collection would walk all of torch's objects
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
