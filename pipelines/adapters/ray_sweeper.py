"""The last program of a command that started Ray: `python ray_sweeper.py FOLDER EXIT_CODE`.

It takes the driver's place and process id, so Ray's processes are its descendants.
"""

import shutil
import sys
import time
from contextlib import suppress

import psutil

if __name__ == "__main__":
    started = psutil.Process().children(recursive=True)
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + 5
    for process in started:  # psutil.wait_procs would also wait for init to reap the orphans, which some never do
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    sys.exit(int(sys.argv[2]))
