"""P9 and P10: recorded before it is signed, synced before it is answered, never done twice."""

from typing import Any

import msgspec
from msgspec import Struct, field

from fuzz.auditor.evidence import AuditedRequest, AuditedResponse, SignedAction
from fuzz.auditor.exchange_view import ExchangeView
from gateway.store.ledger.interface import Row

READ_LAG_MS = 11_000  # an order that ran is listed within 10 seconds, and then looked up


class _Order(Struct):
    asset: int = field(name="a")
    reduce_only: bool = field(name="r")


class _Action(Struct):
    orders: list[_Order] = []


class _ActionRow(Struct):
    nonce: int
    action: _Action
    expires_ms: int


class _OriginalRequest(Struct):
    """The first request under a key."""

    request: AuditedRequest
    decision_seq: int = 0
    reply: Any = None
    has_signed_orders: bool = False
    has_signed_entry: bool = False


_read_action = msgspec.json.Decoder(_ActionRow).decode


class LedgerAuditor:
    def __init__(self, view: ExchangeView, secret: bytes) -> None:
        self._view = view
        self._secrets = (secret, secret.hex().encode())
        self._written_nonces: set[int] = set()
        self._unexecuted: dict[int, _ActionRow] = {}  # by nonce
        self._written_seq = self._synced_seq = 0
        self._decision_seqs: dict[AuditedRequest, int] = {}
        self._originals: dict[str, _OriginalRequest] = {}

    def check_for_secrets(self, text: bytes) -> None:
        if any(secret in text for secret in self._secrets):
            self._view.report_violation("P10", "the wallet's key was written out")

    def on_appended(self, row: Row, request: AuditedRequest | None) -> None:
        self.check_for_secrets(row.body)
        if request and row.kind == "decision":
            self._decision_seqs[request] = row.seq
            if request.key:
                first = self._originals[request.key]
                first.decision_seq = first.decision_seq or row.seq

    def on_written(self, rows: list[Row]) -> None:
        self._written_seq = rows[-1].seq
        for action_row in (_read_action(row.body) for row in rows if row.kind == "action"):
            self._written_nonces.add(action_row.nonce)
            self._unexecuted[action_row.nonce] = action_row

    def on_executed(self, nonce: int) -> None:
        self._unexecuted.pop(nonce, None)

    def has_exit_in_doubt(self, asset: int) -> bool:
        """Whether an exit of a killed process may still run, or have run and not be listed yet."""
        view = self._view
        return any(
            row.nonce <= view.started_ms
            and view.clock() <= row.expires_ms + READ_LAG_MS
            and any(order.asset == asset and order.reduce_only for order in row.action.orders[:1])
            for row in self._unexecuted.values()
        )

    def on_synced(self, seq: int) -> None:
        self._synced_seq = max(self._synced_seq, seq)

    def on_restart(self, last_seq: int) -> None:
        """An exit whose record was lost may run again. An entry may not."""
        self._written_seq, self._synced_seq = last_seq, min(self._synced_seq, last_seq)
        self._decision_seqs.clear()
        for first in self._originals.values():
            if first.decision_seq > last_seq:
                first.decision_seq, first.reply, first.has_signed_orders = 0, None, False

    def on_request(self, request: AuditedRequest) -> None:
        if request.key:
            request.is_repeat = (
                self._originals.setdefault(request.key, _OriginalRequest(request)).request
                is not request
            )

    def on_signed(self, signed: SignedAction) -> None:
        view, request = self._view, signed.request
        is_written = signed.nonce in self._written_nonces
        if request and signed.legs:
            is_written &= 0 < self._decision_seqs.get(request, 0) <= self._written_seq
        if not is_written and (signed.entry or not view.is_disk_failing):
            view.report_violation("P9", "an action was signed before its decision was committed")
        if request and request.key and signed.legs:
            first = self._originals[request.key]
            has_traded = first.has_signed_orders or (signed.entry and first.has_signed_entry)
            if first.request is not request and has_traded:
                view.report_violation("P9", "a repeated request was signed again")
            first.request, first.has_signed_orders = request, True
            first.has_signed_entry |= signed.entry is not None

    def check_response(self, reply: Any, decision_seq: int, requested_ms: int) -> None:
        self.check_for_secrets(msgspec.json.encode(reply))
        if decision_seq > self._synced_seq and not self._view.disk_failed_since(requested_ms):
            self._view.report_violation(
                "P9", "a request was answered before its decision was synced"
            )

    def on_response(self, request: AuditedRequest, response: AuditedResponse) -> None:
        view, seq = self._view, self._decision_seqs.pop(request, None)
        self.check_response(response.reply, seq or 0, request.requested_ms)
        if seq is None and not request.is_repeat:
            view.report_violation("P9", "a request was answered with no decision on record")
        if request.key is None:
            return
        first = self._originals[request.key]
        if first.reply is None:
            first.reply = response.reply
        elif response.reply != first.reply:
            may_be_lost = view.started_ms >= first.request.requested_ms or not first.decision_seq
            if not (may_be_lost and response.codes == ["outcome_unknown"]):
                view.report_violation(
                    "P9", f"a repeat got the response {response.reply}, and the first {first.reply}"
                )
