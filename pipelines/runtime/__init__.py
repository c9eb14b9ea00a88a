"""Where work runs: on this process's threads, or on Ray, from a supervised child process."""
