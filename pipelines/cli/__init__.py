"""The `riskheads` command: the functions of `api`, with options, printing and exit codes."""
