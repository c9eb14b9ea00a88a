"""The `riskheads` command. Stages are imported inside each command, so that `--help` is instant."""
