"""What agents keep: notes, alerts, watchlists and exits."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    keys = ("account", "kind", "agent", "key")
    op.create_table(
        "shelf",
        *(sa.Column(name, sa.String, primary_key=True) for name in keys),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )
