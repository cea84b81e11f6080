"""The home, accounts, agents, policies, snapshots and the ledger."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "home",
        sa.Column("network", sa.String, primary_key=True),
        sa.Column("exchange_url", sa.String),
    )
    op.create_table(
        "account",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("address", sa.String, nullable=False, unique=True),
        sa.Column("owner", sa.String, nullable=False),
        sa.Column("policy_source", sa.String, nullable=False),
        sa.Column("policy_text", sa.String, nullable=False),
        sa.Column("created_ms", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "agent",
        sa.Column("client_address", sa.String, primary_key=True),
        sa.Column("token_hash", sa.String, nullable=False, unique=True),
        sa.Column("account", sa.String, sa.ForeignKey("account.name"), nullable=False),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("scopes", sa.String, nullable=False),
        sa.Column("alias_reads", sa.Boolean, nullable=False),
        sa.Column("policy_source", sa.String),
        sa.Column("policy_text", sa.String),
        sa.Column("created_ms", sa.BigInteger, nullable=False),
        sa.Column("expires_ms", sa.BigInteger),
        sa.Column("revoked_ms", sa.BigInteger),
    )
    op.create_table(
        "policy",
        sa.Column("version", sa.String, primary_key=True),
        sa.Column("body", sa.String, nullable=False),
        sa.Column("created_ms", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "snapshot",
        sa.Column("account", sa.String, primary_key=True),
        sa.Column("seq", sa.BigInteger, nullable=False),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )
    optional = ("agent", "market", "verdict", "run", "decision", "key")
    op.create_table(
        "ledger",
        sa.Column("account", sa.String, primary_key=True),
        sa.Column("seq", sa.BigInteger, primary_key=True),
        sa.Column("kind", sa.String, nullable=False),
        sa.Column("at_ms", sa.BigInteger, nullable=False),
        *(sa.Column(column, sa.String) for column in optional),
        sa.Column("body", sa.LargeBinary, nullable=False),
        sa.Column("hash", sa.LargeBinary, nullable=False),
    )
    for column in ("kind", "at_ms", *optional):
        is_set = sa.text(f'"{column}" IS NOT NULL') if column in optional else None
        op.create_index(
            f"ledger_{column}",
            "ledger",
            ["account", column, "seq"],
            sqlite_where=is_set,
            postgresql_where=is_set,
        )
