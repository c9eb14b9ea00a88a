"""The entry point of `riskheads` and of `python -m pipelines`."""

from pipelines.cli import interrupts


def main() -> None:
    interrupts.exit_at_once()
    from pipelines.cli import main as command_line

    command_line.main()


if __name__ == "__main__":
    main()
