"""What a cost cap allows a conversation in batches, and whether `reprocess` sent it."""

from datetime import datetime

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.add_column("episode_enrolments", sa.Column("allowance", sa.Float()))
    for name in ("is_capped", "is_redo"):
        flag: sa.Column[bool] = sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false())
        op.add_column("episode_enrolments", flag)
    # Replies to the earlier prompt cannot be used. Sending again costs money, so it waits to be asked for.
    hold = sa.text(
        "UPDATE episode_conversations SET due_at = :never, reason = 'Its batch was open at an upgrade.' "
        "WHERE status = 'pending' AND key IN (SELECT key FROM episode_enrolments)"
    )
    op.execute(hold.bindparams(never=datetime(9000, 1, 1)))  # noqa: DTZ001 - stored times have no zone
    op.execute("DELETE FROM episode_enrolments")
