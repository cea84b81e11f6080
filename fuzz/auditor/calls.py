"""Audits `/v1` calls: their order requests together must not exceed the call's arguments."""

from collections import defaultdict, deque
from decimal import Decimal
from typing import Any

from fuzz.auditor import refusals, reserve
from fuzz.auditor.caps import ROUNDING_USD, CapAuditor
from fuzz.auditor.daily_loss import DailyLossAuditor
from fuzz.auditor.evidence import AuditedCall, AuditedRequest, Leg, SignedAction
from fuzz.auditor.exchange_view import RECOVERY_MS, ExchangeView
from fuzz.auditor.holdings import Holding, sum_sizes
from fuzz.auditor.money import LossAuditor
from fuzz.auditor.owner_limits import OwnerLimitAuditor, apply_market_limits
from fuzz.auditor.positions import ShadowPositions
from fuzz.auditor.responses import VALID_EXIT_ERROR_CODES
from gateway.common.decimals import ZERO
from gateway.model.instrument import MIN_ORDER_USD
from gateway.paper.margin import compute_available_usd, get_leverage
from gateway.store.ledger.interface import Row

ENTRY_OPERATIONS = ("open_trade", "open_twap", "place_order")
EXIT_OPERATIONS = ("close_trade", "tighten_stop", "cancel_orders")
REDUCING_OPERATIONS = (*EXIT_OPERATIONS, "set_target", "set_exits", "sell_spot", "set_spot_stop")
MARGIN_SLACK = Decimal("1.1")  # for fees, and the sizing margin
_SIDES = {"long": 1, "buy": 1, "short": -1, "sell": -1}


class CallAuditor:
    def __init__(
        self,
        view: ExchangeView,
        books: ShadowPositions,
        caps: CapAuditor,
        money: LossAuditor,
        daily_loss: DailyLossAuditor,
        owner_limits: OwnerLimitAuditor,
    ) -> None:
        self._view, self._books, self._caps = view, books, caps
        self._money, self._daily_loss, self._owner_limits = money, daily_loss, owner_limits
        self._originals: dict[tuple[str, str], AuditedCall] = {}  # by agent and idempotency key
        self._times_ms: defaultdict[str, deque[int]] = defaultdict(deque)

    def on_call(self, call: AuditedCall) -> None:
        call.requested_ms, times_ms = self._view.clock(), self._times_ms[call.agent]
        times_ms.append(call.requested_ms)
        while times_ms[0] < call.requested_ms - 60_000:
            times_ms.popleft()

    def on_appended(self, row: Row, call: AuditedCall) -> None:
        if row.kind == "decision":
            call.decision_seq = row.seq
        elif row.kind == "call" and call.key:
            call.seq = row.seq
            first = self._originals.setdefault(identity := self._get_identity(call), call)
            if first is not call and (first.seq or first.child_entries):
                self._view.report_violation("P9", f"a repeat of {call.key} was run again")
            self._originals[identity] = call

    def _get_identity(self, call: AuditedCall) -> tuple[str, str]:
        """An exit that reuses the key of a different call is no repeat of it, and must run (P7)."""
        key = call.key or ""
        exit_key = f"{key} {call.name} {sorted(call.arguments.items())}"
        first = self._originals.get((call.agent, key))
        is_exit = call.name in REDUCING_OPERATIONS or call.arguments.get("reduce_only")
        is_reused = first and (first.name, first.arguments) != (call.name, call.arguments)
        return call.agent, exit_key if is_exit and is_reused else key

    def on_restart(self, last_seq: int) -> None:
        """An exit whose record was lost may run again. An entry may not."""
        for first in self._originals.values():
            if first.seq > last_seq:
                first.seq, first.body = 0, None

    def check_entry(
        self,
        call: AuditedCall,
        signed: SignedAction,
        request: AuditedRequest,
        entry: Leg,
        stop: Leg,
    ) -> None:
        view, coin = self._view, self._view.get_coin(entry.asset) or ""
        asked = call.arguments.get("market"), _SIDES.get(call.arguments.get("side", ""))
        if call.name not in ENTRY_OPERATIONS or asked != (coin, entry.side):
            view.report_violation("P8", f"{call.name} of {asked} led to an entry in {coin}")
        if call.key and not call.seq:
            view.report_violation("P9", "an entry was signed for a call that is not on record")
        if (level := call.get_decimal("stop")) and entry.side * (stop.level - level) < 0:
            view.report_violation("P2", f"a stop asked at {level} was signed at {stop.level}")
        holding = Holding(view, coin, call.agent, entry.side)
        size, risk_usd = (
            entry.size,
            self._caps.compute_risk_usd(request, entry, entry.price, stop.level),
        )
        for earlier in call.child_entries:
            trade = self._books.trade_of[earlier.legs[0].cloid or ""]
            pending = holding.get_pending_size(trade)
            if units := trade.filled + pending:
                price = (trade.cost_usd + pending * trade.entry.price) / units
                size += units
                risk_usd += units * holding.compute_unit_risk(price, trade.stop_px, trade.allowance)
        call.child_entries.append(signed)
        stated_usd = call.get_decimal("risk_usd") or request.limits.max_risk_per_trade_usd
        if risk_usd - ROUNDING_USD > stated_usd:
            view.report_violation(
                "P3", f"the child orders of one entry risk {risk_usd:.4f}, past {stated_usd}"
            )
        if size > (call.get_decimal("size") or size):
            view.report_violation(
                "P8", f"{size} {coin} was signed for an order of {call.get_decimal('size')}"
            )

    def check_repeat(self, call: AuditedCall, body: dict[str, Any], code: str | None) -> None:
        first = self._originals.get(self._get_identity(call))
        answer = {name: value for name, value in body.items() if name != "replayed"}
        if code:  # the wording may say that it is a repeat
            answer["error"] = body["error"] | {"message": None}
        if first is call:
            call.body = answer
        elif first and first.seq and code not in ("rate_limited", "bad_request"):
            if code == "outcome_unknown" and self._view.started_ms >= first.requested_ms:
                return
            if (first.name, first.arguments) != (call.name, call.arguments):
                if code != "idempotency_conflict":
                    self._view.report_violation(
                        "P9", f"a key that was used otherwise got the response {body}"
                    )
            elif first.body not in (None, answer):
                self._view.report_violation(
                    "P9", f"a repeat got the response {body}, and the first {first.body}"
                )

    def check_exit_allowed(self, call: AuditedCall, code: str | None) -> None:
        view, coin = self._view, call.arguments.get("market", "")
        if call.name not in EXIT_OPERATIONS or self._is_repeat(call):
            return
        is_partial = "percent" in call.arguments or "minutes" in call.arguments
        is_rationed = code == "exchange_reserve" and reserve.is_scarce(view)
        if is_rationed and (call.name == "tighten_stop" or is_partial):
            return
        if code and code not in VALID_EXIT_ERROR_CODES:
            view.report_violation("P7", f"{call.name} was refused with {code}")
        holding = self._books.holdings.get(coin)
        if not (holding and holding.required_stops and holding.agent == call.agent):
            return
        is_known = holding.held_since_ms < call.requested_ms - view.max_staleness_ms
        if not is_known or call.requested_ms - view.records_lost_ms <= RECOVERY_MS:
            return
        signed = [leg for request in call.requests for leg in request.signed_legs()]
        is_whole_close = call.name == "close_trade" and not is_partial
        if is_whole_close and not any(leg.is_immediate for leg in signed):
            view.report_violation(
                "P7", f"nothing was signed to close {call.agent}'s {coin}: {code}"
            )
        level = call.get_decimal("stop")
        if level and not code and view.is_fault_free and not self._has_moved(holding, call):
            stops = [(order.trigger_px or ZERO, order.size) for order in holding.list_stops()]
            tight = [stop_lot for stop_lot in stops if holding.side * (stop_lot[0] - level) >= 0]
            if sum_sizes(tight) < holding.held:
                view.report_violation(
                    "P7", f"{coin} has no stop at {level}, though its agent was told so"
                )

    def _has_moved(self, holding: Holding, call: AuditedCall) -> bool:
        return holding.exchange_changed_ms >= call.requested_ms - self._view.max_staleness_ms

    def _is_repeat(self, call: AuditedCall) -> bool:
        return self._originals.get(self._get_identity(call), call) is not call

    def _compute_max_open_risk_usd(self) -> Decimal:
        books = self._books
        risk_usd = sum(
            [holding.compute_max_risk_usd() for holding in books.list_open_holdings()], ZERO
        )
        for coin, size in books.get_external_sizes().items():  # bounded by the notional
            risk_usd += abs(size) * self._view.books[coin].mark
        return risk_usd

    def get_valid_refusal_codes(self, call: AuditedCall) -> set[str] | None:
        """Return the valid refusal codes for a market entry with an explicit stop and risk."""
        view, level, risk_usd = self._view, call.get_decimal("stop"), call.get_decimal("risk_usd")
        book = view.books.get(call.arguments.get("market", ""))
        is_plain = call.name == "open_trade" and not {"entry", "targets"} & call.arguments.keys()
        if not (is_plain and book and level and risk_usd) or self._is_repeat(call):
            return None
        side, market, mark = _SIDES[call.arguments["side"]], book.market, book.mark
        if side * (mark - level) <= 0:
            return None

        def leg(side: int, size: Decimal, price: Decimal, kind: str) -> Leg:
            return Leg(market.asset, side, size, price, price, kind, True, kind != "Ioc", None)

        request, results = AuditedRequest(call.agent, call.limits, {}, call=call), set()
        target_px = call.get_decimal("target") or mark + 100 * (mark - level)
        band_px = mark * (1 + side * call.limits.max_entry_deviation_pct / 100)
        for price in (mark, band_px):  # the size lies between those for these prices
            size = risk_usd / self._caps.compute_risk_usd(
                request, leg(side, Decimal(1), price, ""), price, level
            )
            size = max(size, market.round_size(MIN_ORDER_USD / price, up=True))
            legs = [(side, price, "Ioc"), (-side, level, "sl"), (-side, target_px, "tp")]
            plain = refusals.PlainEntry(
                *(leg(other_leg, size, px, kind) for other_leg, px, kind in legs)
            )
            results |= refusals.get_valid_refusal_codes(
                view,
                self._books,
                self._caps,
                self._money,
                self._daily_loss,
                self._owner_limits,
                request,
                plain,
            )
            max_leverage = apply_market_limits(call.limits, market.name).max_leverage
            leverage = min(get_leverage(view.account, market).value, max_leverage)
            margin_usd = size * price / (1 if "stop_past_liquidation" in results else leverage)
            if margin_usd * MARGIN_SLACK > compute_available_usd(
                view.exchange.state, view.account, ""
            ):
                results.add("notional_cap")
        # `open_trade` sizes to what the open risk leaves of the loss limits.
        total_usd = risk_usd + self._compute_max_open_risk_usd()
        results |= self._daily_loss.get_valid_refusal_codes(request, total_usd)
        if len(self._times_ms[call.agent]) > call.limits.rates.trade_writes_per_minute:
            results.add("rate_limited")
        return results
