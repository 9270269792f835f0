"""The `episodes` script, and `python -m extractor`."""


def main() -> None:
    from extractor import cli

    cli.main()


if __name__ == "__main__":
    main()
