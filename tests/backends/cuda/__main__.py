"""Run a module on the emulator, if there is no GPU: python -m tests.backends.cuda MODULE ..."""

import runpy
import sys

from .targets import prepare

if __name__ == "__main__":
    prepare()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
