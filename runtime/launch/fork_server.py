"""The fork server's first import. Importing it changes the process, so nothing else may."""

import gc
import os
import signal
import sys

from dscc.runtime.launch.rank_process import die_with_parent, silence
from dscc.runtime.system.signals import STOPPING

die_with_parent()
silence()
# What the imports make stays alive, and collections would take a fifth of their time. Each rank enables them again.
gc.disable()
# Its end would kill the ranks, which may be saving after a signal to the whole process group.
if sys.platform == "linux":
    for number in STOPPING:
        signal.signal(number, signal.SIG_IGN)
# An OpenMP thread pool does not survive a fork: a rank would wait for its threads for ever.
os.environ["OMP_NUM_THREADS"] = "1"
