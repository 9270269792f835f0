"""The sizes past which input is refused."""

MAX_RECORD_CHARACTERS = 32 * 2**20
"""One JSON record, one table row or one plain-text file."""
MAX_GROUP_BYTES = 128 * 2**20
"""All the rows, spans or comments of one conversation."""
MAX_EXPANSION = 250
"""How many times its own size an archive may unpack to, once it passes `FREE_EXPANSION_BYTES`."""
FREE_EXPANSION_BYTES = 64 * 2**20
MAX_ARCHIVE_DEPTH = 3
MAX_ARCHIVE_MEMBERS = 100_000


def megabytes(size: int) -> str:
    return f"{size / 2**20:,.0f} MB"
