"""`ledger search`, `show`, `verify`, `checkpoint` and `export`; `evidence export` and `verify`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
lazy import msgspec

from gateway.cli.common import (
    account_options,
    format_table,
    get_current_home,
    get_shared_option,
    output_options,
)
from gateway.cli.report_options import (
    EXISTING_FILE,
    NEW_FILE,
    Json,
    create_file,
    filter_options,
    force_option,
    format_amount,
    format_time,
    open_ledger_readers,
    print_report,
    resolve_account_query,
    truncate_line,
    write_export,
)
from gateway.common.clock import wall_clock_ms
from gateway.common.errors import UserError
from gateway.common.progress import iterate_with_progress
lazy from gateway.node.report_jobs import Export
lazy from gateway.reports import signing
lazy from gateway.reports import verify as chain
lazy from gateway.reports.evidence import write_bundle
lazy from gateway.reports.evidence_verifier import VerifiedBundle, verify_bundle
lazy from gateway.reports.search import fetch_full_page, fetch_page
lazy from gateway.reports.signing import get_key_path
lazy from gateway.reports.verify import make_checkpoint

ROW_NUMBER = click.IntRange(1, 2**62)
TAGS = ("kind", "agent", "market", "verdict", "run", "decision")

row_filters = filter_options(*TAGS, "since", "until")


@click.group()
def ledger() -> None:
    """Search, verify and export the record of every call."""


def _format_page(page: Json) -> Iterator[str]:
    rows = [
        [
            row["id"],
            format_time(row["at_ms"]),
            *(row.get(tag) and truncate_line(row[tag], 32) for tag in TAGS),
        ]
        for row in page["rows"]
    ]
    yield from (
        format_table([["ID", "UTC", *map(str.upper, TAGS)], *rows]) if rows else ["No row matches."]
    )
    if page["next"]:
        yield f"For older rows, add --before {page['next']}."


@ledger.command()
@row_filters
@click.option("--limit", default=50, type=click.IntRange(1, 10_000), help="Default: 50.")
@click.option("--before", type=ROW_NUMBER, metavar="ID", help="Only rows older than this one.")
@account_options
def search(limit: int, before: int | None, **fields: Any) -> None:
    """List rows, newest first."""
    print_report(
        fetch_full_page(*resolve_account_query(fields), before=before, limit=limit), _format_page
    )


@ledger.command("show")
@click.argument("row_id", metavar="ID", type=ROW_NUMBER)
@account_options
def show_row(row_id: int) -> None:
    """Print one row in full."""
    rows = fetch_page(*resolve_account_query({}), before=row_id + 1, limit=1).rows
    if not rows or rows[0].id != row_id:
        raise UserError(f"the ledger has no row {row_id}")
    print_report(rows[0], lambda row: [json.dumps(row, indent=2, ensure_ascii=False)])


def _format_verification(result: Json) -> Iterator[str]:
    for account in result["accounts"]:
        if not account["ok"]:
            yield f"{account['account']}: DAMAGED: {account['problem']}"
            continue
        yield f"{account['account']}: all {account['rows']:,} rows verify"
        if account["pruned"]:
            yield f"  Retention has deleted {account['pruned']:,} reads and quotes."
        if account["lost"]:
            yield (
                f"  Lost rows: {account['lost']:,}. The gateway could not save them "
                "(a full or failing disk), or a database rollback removed them."
            )
            yield "  The ledger records the gap itself, so it is not a sign of tampering."
    if result["ok"] and not result["checkpoint"]:
        yield "A truncated or rewritten chain shows only against an earlier --checkpoint."
    elif result["ok"] and not result["checkpoint_covers_reads"]:
        yield "This checkpoint has format 1, which does not cover reads and quotes. Make a new one."


@ledger.command()
@click.option("--checkpoint", type=EXISTING_FILE, help="Also find a cut or rewritten ledger.")
@click.option("--key", metavar="HEX", help="Who must have signed it. Default: this home's key.")
@account_options
def verify(checkpoint: Path | None, key: str | None) -> None:
    """Find edited, removed and reordered rows, in every account. Exits with 1 if there is one."""
    readers, signed = open_ledger_readers(), None
    if checkpoint:
        with checkpoint.open("rb") as file:
            signed = chain.parse_checkpoint(file.read(chain.MAX_CHECKPOINT_BYTES))
        readers = [readers[0]._replace(account=get_shared_option("account") or signed.account)]
        key = (
            signing.get_public_key(signing.get_key_path(get_current_home())) if key is None else key
        )
    elif key is not None:
        raise click.UsageError("--key needs --checkpoint")
    results = [
        chain.verify_ledger(reader, signed, key)
        for reader in iterate_with_progress("Verifying", readers)
    ]
    is_ok = all(result.ok for result in results)
    covers_reads = signed is not None and signed.covers_prunable_rows
    report = {"ok": is_ok, "checkpoint": bool(signed), "checkpoint_covers_reads": covers_reads}
    print_report(report | {"accounts": results}, _format_verification)
    if not is_ok:
        raise SystemExit(1)


@ledger.command()
@click.argument("file", type=NEW_FILE)
@force_option
@account_options
def checkpoint(file: Path, force: bool) -> None:
    """Verify the ledger, and sign its present end into FILE."""
    reader, _ = resolve_account_query({})
    with create_file(file, force) as output:
        created = make_checkpoint(reader, get_key_path(get_current_home()), wall_clock_ms())
        output.write(msgspec.json.format(msgspec.json.encode(created)) + b"\n")
    print_report(
        created,
        lambda body: [
            f"Signed up to row {body['last_seq']:,} with the key {body['signed']['public_key']}.",
            f"Keep {file} where this machine cannot change it.",
        ],
    )


@ledger.command("export")
@click.argument("file", type=NEW_FILE)
@row_filters
@force_option
@account_options
def export_rows(file: Path, force: bool, **fields: Any) -> None:
    """Write rows as JSON Lines, oldest first. A FILE of - is standard output."""
    write_export(Export("ledger.jsonl", *resolve_account_query(fields)), file, force, "rows")


@click.group()
def evidence() -> None:
    """A run's signed record, which anyone can check offline."""


def _format_manifest(manifest: Json) -> Iterator[str]:
    summary, outcome = manifest["summary"], manifest["summary"]["outcome"]
    about = [key for key in ("account", "network", "agent", "run") if manifest[key]]
    yield ", ".join(f"{key} {truncate_line(manifest[key])}" for key in about)
    yield f"{format_time(summary['first_ms'])} to {format_time(summary['last_ms'])} UTC"
    yield ", ".join(f"{name}: {count:,}" for name, count in summary["counts"].items())
    yield f"PnL {format_amount(outcome['pnl_usd'])} USD, from {outcome['closed']} closed trades"
    checks = summary["checklist"]
    yield from format_table(
        [[check["grade"].upper(), check["name"], check["detail"]] for check in checks]
    )


@evidence.command("export")
@click.argument("file", type=NEW_FILE)
@filter_options("run", "agent")
@force_option
@account_options
def export_bundle(file: Path, force: bool, **fields: Any) -> None:
    """Write a signed zip of a run, an agent or the whole account."""
    (reader, query), key_file = (
        resolve_account_query(fields),
        signing.get_key_path(get_current_home()),
    )
    with create_file(file, force) as output:
        manifest = write_bundle(reader, key_file, output, query, wall_clock_ms())
    created = VerifiedBundle(signing.get_public_key(key_file), manifest)
    last_line = f"Wrote {file}, signed with the key {created.public_key}."
    print_report(created, lambda result: [*_format_manifest(result["manifest"]), last_line])


@evidence.command("verify")
@click.argument("file", type=EXISTING_FILE)
@click.option("--key", metavar="HEX", help="The public key that must have signed it.")
@output_options
def verify_evidence(file: Path, key: str | None) -> None:
    """Check a bundle. It needs no home and no network."""
    verified = verify_bundle(file, key)
    lines = [f"The bundle is intact, and signed with the key {verified.public_key}."]
    if key is None:
        lines.append("Anyone can make a key: give the gateway's as --key to know who signed.")
    print_report(verified, lambda result: [*_format_manifest(result["manifest"]), *lines])
