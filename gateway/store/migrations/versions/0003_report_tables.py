"""Signals' images, and the leaderboard's contenders."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "signal_image",
        sa.Column("account", sa.String, primary_key=True),
        sa.Column("agent", sa.String, primary_key=True),
        sa.Column("sha256", sa.String, primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "contender",
        sa.Column("account", sa.String, primary_key=True),
        sa.Column("agent", sa.String, primary_key=True),
        sa.Column("name", sa.String, nullable=False, unique=True),
    )
