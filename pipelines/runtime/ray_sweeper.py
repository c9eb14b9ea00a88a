"""The last program of a command that started Ray: `python ray_sweeper.py FOLDER EXIT_CODE SPARED_PID...`.

It takes the driver's place and process id, so Ray's processes are its descendants. So are the children that
the driver inherited, such as a shell's `>(sort)`: those are spared, with their own descendants.
"""

import shutil
import sys
import time
from contextlib import suppress

import psutil

if __name__ == "__main__":
    folder, exit_code, *spared = sys.argv[1:]
    started = []
    for child in psutil.Process().children():
        if str(child.pid) not in spared:
            with suppress(psutil.NoSuchProcess):
                started += [child, *child.children(recursive=True)]
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + 5
    for process in started:  # psutil.wait_procs would also wait for init to reap the orphans, which some never do
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)
    shutil.rmtree(folder, ignore_errors=True)
    sys.exit(int(exit_code))
