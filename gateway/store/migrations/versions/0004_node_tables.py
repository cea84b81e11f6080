"""The nodes that share a database."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

RAISE_REVISION = """
CREATE FUNCTION raise_revision() RETURNS trigger LANGUAGE plpgsql AS
'BEGIN UPDATE revision SET number = number + 1; RETURN NULL; END'
"""


def upgrade() -> None:
    op.create_table(
        "node",
        sa.Column("session_pid", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("url", sa.String, nullable=False),
    )
    op.create_table(
        "revision",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("number", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "shared_file",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "mail",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("account", sa.String, nullable=False),
        sa.Column("kind", sa.String, nullable=False),
        sa.Column("agent", sa.String),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "stash",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("account", sa.String, nullable=False),
        sa.Column("rows", sa.LargeBinary, nullable=False),
    )
    if op.get_bind().dialect.name == "postgresql":
        op.execute("INSERT INTO revision VALUES ('records', 0)")
        op.execute(RAISE_REVISION)
        for table in ("home", "account", "agent", "shared_file", "mail"):
            op.execute(
                f"CREATE TRIGGER revise BEFORE INSERT OR UPDATE ON {table}"
                " FOR EACH STATEMENT EXECUTE FUNCTION raise_revision()"
            )
