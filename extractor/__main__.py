"""The `episodes` script, and `python -m extractor`."""

import sys


def main() -> None:
    """Run a command. A hook runs at every prompt of a coding agent, so it does not wait for Typer to load."""
    if sys.argv[1:2] == ["hook"]:
        from extractor.agents.hooks import client

        if (flags := client.flags_in(sys.argv[2:])) is not None:
            client.run(flags)
            return
    from extractor import cli

    cli.main()


if __name__ == "__main__":
    main()
