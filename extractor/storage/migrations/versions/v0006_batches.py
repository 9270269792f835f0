"""Batches that are with a provider."""

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    pass
