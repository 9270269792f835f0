"""What a cost cap allows a conversation in batches, and whether `reprocess` sent it."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.add_column("episode_enrolments", sa.Column("allowance", sa.Float()))
    for name in ("is_capped", "is_redo"):
        flag: sa.Column[bool] = sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false())
        op.add_column("episode_enrolments", flag)
