"""Verifies an evidence bundle offline, from the file alone."""

import zlib
from functools import partial
from hashlib import file_digest
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import msgspec
from msgspec import Struct

from gateway.common.errors import UserError
from gateway.common.progress import track_progress
from gateway.reports.evidence import MANIFEST, ROWS, SIGNATURE, Manifest, get_policy_path
from gateway.reports.evidence_summary import Summariser
from gateway.reports.search import ExportLine
from gateway.reports.signing import ReportSignature
from gateway.reports.verify import has_valid_hash
from gateway.store.ledger.hash_chain import PRUNABLE_KINDS

MAX_LINE_BYTES = 16 * 2**20  # of a row, and of the manifest
MAX_UNPACKED_BYTES = 64 * 2**30


class VerifiedBundle(Struct):
    public_key: str
    manifest: Manifest


def verify_bundle(path: Path, expected_key: str | None = None) -> VerifiedBundle:
    try:
        with ZipFile(path) as bundle, track_progress("Verifying the bundle"):
            verified = _verify_manifest(bundle, expected_key)
            _check_files(bundle, verified.manifest)
            _check_rows(bundle, verified.manifest)
    except (BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise UserError(f"{path} is not a readable evidence bundle: {error}") from None
    except (ValueError, UserError) as error:
        raise UserError(f"{path} does not verify: {error}") from None
    return verified


def _verify_manifest(bundle: ZipFile, expected_key: str | None) -> VerifiedBundle:
    if sum(member.file_size for member in bundle.infolist()) > MAX_UNPACKED_BYTES:
        raise ValueError(f"it unpacks to over {MAX_UNPACKED_BYTES // 2**30} GB")
    if missing := {MANIFEST, SIGNATURE} - set(bundle.namelist()):
        raise ValueError(f"it has no {min(missing)}")
    with bundle.open(MANIFEST) as manifest, bundle.open(SIGNATURE) as signature_file:
        text = manifest.read(MAX_LINE_BYTES)
        signature = msgspec.json.decode(signature_file.read(MAX_LINE_BYTES), type=ReportSignature)
    if problem := signature.find_problem(text, expected_key):
        raise ValueError(problem)
    return VerifiedBundle(signature.public_key, msgspec.json.decode(text, type=Manifest))


def _check_files(bundle: ZipFile, manifest: Manifest) -> None:
    names = [name for name in bundle.namelist() if not name.endswith("/")]
    if sorted(names) != sorted({*manifest.files, MANIFEST, SIGNATURE, ROWS}):
        raise ValueError("its files are not those that the manifest lists")
    for name, digest in manifest.files.items():
        with bundle.open(name) as member:
            if file_digest(member, "sha256").hexdigest() != digest:  # type: ignore[call-overload]
                raise ValueError(f"{name!r:.80} was changed")
    for version in manifest.summary.policy_versions:
        if not manifest.files.get(get_policy_path(version), "").startswith(version):
            raise ValueError(f"it lacks the text of the policy {version!r:.40}")


def _check_rows(bundle: ZipFile, manifest: Manifest) -> None:
    summariser, decode = Summariser(), msgspec.json.Decoder(ExportLine).decode
    last_seq, head = -1, b""
    size_bytes = bundle.getinfo(ROWS).file_size
    with bundle.open(ROWS) as lines, track_progress("Verifying rows", size_bytes) as activity:
        for text in iter(partial(lines.readline, MAX_LINE_BYTES), b""):
            activity.completed += len(text)
            line = decode(text)
            row, previous = line.to_stored_row(manifest.account), bytes.fromhex(line.previous or "")
            is_unlinked = row.seq == last_seq + 1 and previous != head
            if row.seq <= last_seq or is_unlinked or not has_valid_hash(row, previous):
                raise ValueError(f"row {row.seq} was edited or moved")
            last_seq, head = row.seq, previous if row.kind in PRUNABLE_KINDS else row.hash
            summariser.add_row(row)
    if summariser.build_summary(manifest.extent) != manifest.summary:
        raise ValueError("the manifest's figures do not follow from its rows")
