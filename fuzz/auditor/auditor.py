"""Dispatches externally observable events to each check."""

from collections import Counter, deque
from decimal import Decimal
from typing import Any

from msgspec import Struct

from fuzz.auditor import entries, refusals, reserve, responses
from fuzz.auditor.calls import CallAuditor
from fuzz.auditor.caps import CapAuditor
from fuzz.auditor.daily_loss import DailyLossAuditor
from fuzz.auditor.evidence import (
    AuditedCall,
    AuditedRequest,
    AuditedResponse,
    PolicyLimits,
    SignedAction,
    parse_legs,
)
from fuzz.auditor.exchange_view import VISIBLE_FAULTS, ExchangeView
from fuzz.auditor.ledger import LedgerAuditor
from fuzz.auditor.liveness import LivenessAuditor
from fuzz.auditor.lockout import LockoutAuditor
from fuzz.auditor.money import LossAuditor
from fuzz.auditor.owner_limits import OwnerLimitAuditor
from fuzz.auditor.positions import ShadowPositions
from fuzz.auditor.protection import STOP_REPAIR_TIMEOUT_MS, StopAuditor, find_attached_stop
from fuzz.auditor.spot import SpotAuditor, get_cash_change_usd
from fuzz.auditor.triggers import TriggerAuditor
from fuzz.scenario import AGENTS
from gateway.common.decimals import ZERO
from gateway.model.instrument import is_spot_asset, is_spot_coin
from gateway.paper.exchange import ExecutedAction, PaperExchange
from gateway.paper.records import SPOT_PAIR, PaperFill
from gateway.paper.state import Block
from gateway.protocol import actions

LEDGER_RETRY_MS = 2000
ACCOUNT_WIDE_CODES = {"drawdown_lockout", "halted", "ledger_unavailable"}  # checked for any request


class _AcceptanceCheck(Struct):
    """A request that was made while the gateway's state had to be current."""

    state_change_count: int
    valid_codes: set[str] | None  # None: not a plain entry
    is_plain_sale: bool = False


def _is_spot_action(action: actions.Action) -> bool:
    return is_spot_asset(actions.get_primary_asset(action))


class Auditor:
    def __init__(
        self, exchange: PaperExchange, address: str, limits: PolicyLimits, secret: bytes
    ) -> None:
        self.view = view = ExchangeView(exchange, address, limits)
        self.books = books = ShadowPositions(view)
        self.lockout, self.ledger = LockoutAuditor(view), LedgerAuditor(view, secret)
        self.protection, self.caps = StopAuditor(view, books), CapAuditor(view, books, self.lockout)
        self.owner_limits = OwnerLimitAuditor(view, books)
        self.money = LossAuditor(view, books, self.caps, self.lockout)
        self.daily_loss = DailyLossAuditor(view, books, self.caps)
        self.liveness = LivenessAuditor(view, self.protection)
        self.calls = CallAuditor(
            view, books, self.caps, self.money, self.daily_loss, self.owner_limits
        )
        self.triggers = TriggerAuditor(view)
        self.spot = SpotAuditor(view, AGENTS)
        self.revoked: set[str] = set()
        self.counts: Counter[str] = Counter()
        self.refusals: Counter[str] = Counter()
        self.must_halt = self.may_halt = False
        self._lowest_drawdown_limit_pct = limits.max_drawdown_pct
        self._requests: dict[AuditedRequest, _AcceptanceCheck | None] = {}
        self._calls: dict[AuditedCall, _AcceptanceCheck] = {}
        self._unapproved: deque[AuditedCall] = deque(maxlen=100)
        self._approved_tickets: set[tuple[str, str]] = set()  # agent and ticket
        self._in_flight: dict[int, SignedAction] = {}
        self._running: ExecutedAction | None = None
        exchange.before_action.append(self._before_action)
        exchange.block_listeners.insert(0, self._on_block)

    # The exchange

    def _before_action(self, executed: ExecutedAction) -> None:
        self._running = executed
        self.ledger.on_executed(executed.nonce or 0)
        if signed := self._in_flight.pop(executed.nonce or 0, None):
            signed.has_run = True
            self._arrived = signed

    def _on_block(self, block: Block) -> None:
        view, action, self._running = self.view, self._running, None
        if not (block.accounts or block.books):
            return
        is_gateways = action is not None and action.signer is not None
        is_cancel = action and isinstance(action.action, actions.Cancel | actions.CancelByCloid)
        view.changed_ms = view.clock()
        if not is_gateways:
            view.record_state_change()
        for coin in block.books:
            view.record_mark(coin)
        spot_transfer_usd = ZERO
        for fill in block.fills:
            if is_spot_coin(fill.coin):
                spot_transfer_usd += self._on_spot_fill(fill)
                continue
            self.daily_loss.on_fill(fill)
            self.books.on_fill(fill)
            self.caps.on_fill(fill)
            self.counts["fills"] += 1
        for funding in block.fundings:
            self.daily_loss.on_funding(funding)
        if is_gateways:
            self._arrived.is_in_flight = False
        for order in block.order_updates:
            if is_spot_coin(order.coin):
                continue
            if order.status != "open":
                self.books.on_order_ended(order, by_gateway=bool(is_gateways and is_cancel))
            if order.coin not in self.books.holdings and order.cloid is None:
                self.books.external_changed_ms = view.clock()
        self.protection.on_block(block, action)
        moved = [flow.amount_usd for flow in block.cash_flows]
        if any(flow.cause == "withdraw" for flow in block.cash_flows):
            view.withdrawn_ms = view.clock()
        if block.fills or block.books or block.fundings or moved:
            self.lockout.on_change(sum(moved, spot_transfer_usd))

    def _on_spot_fill(self, fill: PaperFill) -> Decimal:
        """Return what to add to the block's cash flows, to get the transfers that it implies."""
        if fill.coin == SPOT_PAIR:  # the owner's
            return ZERO
        self.counts["settlements" if fill.direction else "spot fills"] += 1
        self.caps.on_fill(fill)
        loss_count = len(self.spot.losses)
        for agent, pnl_usd in self.spot.on_fill(fill):
            self.daily_loss.on_spot_sale(fill, agent, pnl_usd)
        self.books.losses += self.spot.losses[loss_count:]
        # A standard account's spot balance is outside the equity, so paying from it is a deposit.
        return -round(get_cash_change_usd(fill), 6) * (1 if self.view.is_unified else 2)

    def on_fault(self, fault: str) -> None:
        self.view.record_state_change()
        if fault not in VISIBLE_FAULTS and fault != "dropped_socket":  # see `on_socket`
            self.view.record_fault()

    def on_socket(self, *, is_up: bool) -> None:
        """A websocket of a running gateway was dropped, or all dropped ones are back."""
        self.protection.count_time()
        self.view.set_socket(is_up=is_up)
        if is_up:
            self.liveness.on_reconnected()

    # The gateway

    def on_signed(
        self,
        action: actions.Action,
        nonce: int,
        until_ms: int | None,
        request: AuditedRequest | None,
    ) -> None:
        view, books = self.view, self.books
        signed = self._in_flight[nonce] = SignedAction(
            action, nonce, until_ms, request, parse_legs(action)
        )
        self.counts["actions signed"] += 1
        self.ledger.on_signed(signed)
        if self._on_spot_signed(signed):
            return
        entries.check_action(view, books, signed)
        books.signed_with.update((leg.cloid or "", signed) for leg in signed.legs)
        if request:
            request.signed.append(signed)
        if signed.entry:
            self._on_entry(signed)
        elif request and request.item_trades:
            for cloid in (leg.cloid or "" for leg in signed.legs):
                item = request.item_by_cloid.get(cloid)
                if item is not None and (trade := books.named.get(request.item_trades[item])):
                    books.trade_of[cloid] = trade
        elif request and (trade := books.find_referenced_trade(request)):
            books.trade_of.update((leg.cloid or "", trade) for leg in signed.legs)
        elif request is None:
            for leg in signed.legs:
                holding = books.find_holding(view.get_coin(leg.asset) or "", -leg.side)
                if leg.is_immediate and holding and not any(t.is_flattened for t in holding.trades):
                    self.protection.check_unrequested_close(holding.coin)

    def _on_spot_signed(self, signed: SignedAction) -> bool:
        """Check and remove the spot legs of `signed`. Return True if it has nothing else."""
        view, request = self.view, signed.request
        spot_legs = [leg for leg in signed.legs if is_spot_asset(leg.asset)]
        for leg in spot_legs:
            self.counts["spot buys signed" if leg.side > 0 else "spot sales signed"] += 1
            view.signing_delay_ms = view.clock() - request.decided_ms if request else 0
            self.spot.on_signed(signed, leg)
            if request and leg.side > 0:
                if self.must_halt:
                    view.report_violation("P8", "a spot buy was signed during a halt")
                self.daily_loss.check_entry(request)
                self.owner_limits.check_entry(request, leg)
                self.lockout.check_entry(request.limits)
            view.signing_delay_ms = 0
        signed.legs = [leg for leg in signed.legs if leg not in spot_legs]
        is_spot_only = not signed.legs and _is_spot_action(signed.action)
        if request and is_spot_only:
            request.signed.append(signed)
        return is_spot_only

    def _on_entry(self, signed: SignedAction) -> None:
        view, books, request, entry = self.view, self.books, signed.request, signed.entry
        if request is None or entry is None:
            view.report_violation("P8", "an entry was signed that nobody asked for")
            return
        stop = find_attached_stop(view, signed, entry)
        if stop is None:
            return
        self.counts["entries signed"] += 1
        if self.must_halt:
            view.report_violation("P8", "an entry was signed during a halt")
        view.signing_delay_ms = view.clock() - request.decided_ms
        entries.check_admission(view, books, request, entry)
        entries.check_price(view, request, entry, stop)
        entries.check_against_request(view, books, request, entry, stop)
        self.caps.check_entry(signed, request, entry, stop)
        self.money.check_entry(request, entry, stop)
        self.daily_loss.check_entry(request)
        self.owner_limits.check_entry(request, entry)
        if request.call:
            self.counts["entries signed for /v1"] += 1
            self.calls.check_entry(request.call, signed, request, entry, stop)
        if request.fired_oid:
            self.counts["trigger entries signed"] += 1
            self.triggers.check_entry(request, entry)
        self.lockout.check_entry(request.limits)
        view.signing_delay_ms = 0
        books.add_trade(signed, request, entry, stop)

    def on_not_sent(self, nonce: int) -> None:
        """The action will certainly never run, and its sender knows it or is dead."""
        if signed := self._in_flight.pop(nonce, None):
            signed.is_in_flight = False

    def on_outage(self, name: str, *, is_active: bool) -> None:
        self.protection.count_time()
        self.view.record_fault()
        if is_active:
            self.view.outages.setdefault(name, self.view.clock())
        else:
            self.view.outages.pop(name, None)

    def on_kill(self, last_seq: int, *, has_lost_records: bool) -> None:
        self.on_outage("down", is_active=True)
        self.view.outages.pop("socket", None)
        self.liveness.on_kill()
        self.lockout.is_lockout_recorded = False
        self.ledger.on_restart(last_seq)
        self.calls.on_restart(last_seq)
        self.owner_limits.on_restart(last_seq)
        self.triggers.on_restart(last_seq)
        self._requests.clear()
        self._calls.clear()
        if has_lost_records:
            self.view.records_lost_ms = self.view.clock()

    def on_policy(self, limits: PolicyLimits) -> None:
        self.lockout.check()
        self.view.limits = limits
        self.view.record_state_change()
        self.lockout.on_policy()
        self.owner_limits.on_policy()
        lowest_pct = min(self._lowest_drawdown_limit_pct, limits.max_drawdown_pct)
        self._lowest_drawdown_limit_pct = lowest_pct

    def on_flatten(self) -> None:
        self.view.record_state_change()
        for holding in self.books.list_open_holdings():
            for trade in holding.trades:
                trade.is_flattened = True

    def on_approval(self, agent: str, ticket: str, *, approves: bool) -> None:
        self.view.record_state_change()
        if approves:
            self._approved_tickets.add((agent, ticket))
        unapproved: list[AuditedRequest | AuditedCall] = [*self._requests, *self._unapproved]
        for waiting in unapproved:
            waiting.is_approved |= approves and waiting.agent == agent

    # Callers

    def _is_isolated(self) -> bool:
        return self.view.is_quiescent and not (self._requests or self.protection.gaps)

    def _list_doubt_codes(self, asset: int) -> set[str]:
        """A late exit would reduce the new trade, so its entry must wait."""
        return {"market_busy"} if self.ledger.has_exit_in_doubt(asset) else set()

    def on_call(self, call: AuditedCall) -> None:
        self.counts["calls to /v1"] += 1
        self.calls.on_call(call)
        self._unapproved.append(call)
        reasons = self.calls.get_valid_refusal_codes(call) if self._is_isolated() else None
        if reasons is not None:
            reasons |= self._list_doubt_codes(
                self.view.books[call.arguments["market"]].market.asset
            )
        self._calls[call] = _AcceptanceCheck(self.view.state_change_count, reasons)

    def on_call_result(self, call: AuditedCall, body: dict[str, Any]) -> None:
        view, acceptance_check, code = (
            self.view,
            self._calls.pop(call),
            body.get("error", {}).get("code"),
        )
        self.ledger.check_response(
            body, 0 if call.requests else call.decision_seq, call.requested_ms
        )
        self.calls.check_repeat(call, body, code)
        self.calls.check_exit_allowed(call, code)
        if call.requests or body.get("replayed") or code is None:
            return  # the order engine's responses were checked
        self.refusals[code] += 1
        self._check_account_wide_code(call, code)
        if (
            acceptance_check.state_change_count == view.state_change_count
            and acceptance_check.valid_codes is not None
        ):
            self.counts["entries checked for acceptance"] += 1
            shared_codes = ACCOUNT_WIDE_CODES | self.spot.list_shared_limit_codes()
            if code not in acceptance_check.valid_codes | shared_codes:
                view.report_violation("acceptance", f"a valid {call.name} got the response {body}")

    def on_request(self, request: AuditedRequest) -> None:
        view, books = self.view, self.books
        request.requested_ms, request.legs = view.clock(), parse_legs(request.action)
        # A fired `open_trade` trigger has no call, and is approved before its request exists.
        request.is_approved = (request.agent, request.ticket) in self._approved_tickets
        self.counts["requests"] += 1
        self.counts["requests with an entry"] += any(leg.may_open for leg in request.legs)
        self.counts["automatic exits"] += request.is_automatic
        if request.fired_oid:
            coin = view.get_coin(request.legs[0].asset) or ""
            request.marks_at_request = view.list_plausible_marks(coin)
        self.ledger.on_request(request)
        request.resting_exits = responses.get_resting_exit_sizes(view)
        if not _is_spot_action(request.action):
            books.on_request(request)
        if request.call:
            request.call.requests.append(request)
        is_isolated = self._is_isolated()
        view.state_change_count += 1
        self._requests[request] = None
        if is_isolated and _is_spot_action(request.action):
            is_plain_sale = self.spot.is_plain_sale(request)
            self._requests[request] = _AcceptanceCheck(view.state_change_count, None, is_plain_sale)
        elif is_isolated:
            plain, reasons = refusals.parse_plain_entry(view, request), None
            is_flip = (
                plain
                and view.account.get_position_size(view.get_coin(plain.entry.asset) or "")
                * plain.entry.side
                < 0
            )
            if plain and not is_flip:
                reasons = refusals.get_valid_refusal_codes(
                    view,
                    books,
                    self.caps,
                    self.money,
                    self.daily_loss,
                    self.owner_limits,
                    request,
                    plain,
                ) | self._list_doubt_codes(plain.entry.asset)
            self._requests[request] = _AcceptanceCheck(view.state_change_count, reasons)

    def on_decided(self, request: AuditedRequest, limits: PolicyLimits) -> None:
        """Record the limits at the decision, which is when the entry's risk is reserved."""
        request.decided_ms, request.is_revoked = self.view.clock(), request.agent in self.revoked
        request.limits, request.account_limits = limits, self.view.limits
        self.counts["decisions"] += 1
        request.decision_number = self.counts["decisions"]

    def on_response(self, request: AuditedRequest, response: AuditedResponse) -> None:
        view, books, acceptance_check = self.view, self.books, self._requests.pop(request)
        is_isolated = (
            acceptance_check is not None
            and acceptance_check.state_change_count == view.state_change_count
        )
        self.ledger.on_response(request, response)
        if _is_spot_action(request.action):
            must_sell = bool(is_isolated and acceptance_check and acceptance_check.is_plain_sale)
            self.spot.on_response(request, response, must_sell=must_sell and not request.is_repeat)
            self.refusals.update(set(response.codes))
            return
        self.triggers.on_response(request, response)
        responses.check_accuracy(view, request, response)
        responses.check_exit_allowed(view, books, request, response, is_isolated=is_isolated)
        if is_isolated:
            responses.check_resting_exits_kept(view, request)
        if not request.is_repeat:
            books.on_response(request, response)
            codes = dict.fromkeys(response.codes)
            self.refusals.update(codes.keys())
            for code in codes:
                self._check_account_wide_code(request, code)
        if is_isolated and acceptance_check and acceptance_check.valid_codes is not None:
            self._check_plain_entry(request, response, acceptance_check.valid_codes)

    def _check_account_wide_code(self, request: AuditedRequest | AuditedCall, code: str) -> None:
        view = self.view
        limit_pct = min(request.limits.max_drawdown_pct, self._lowest_drawdown_limit_pct)
        if code == "drawdown_lockout" and not self.lockout.may_refuse(limit_pct):
            view.report_violation("P5", "an entry was locked out, and equity never fell that far")
        if code == "halted" and not self.may_halt and view.changed_ms < request.requested_ms:
            view.report_violation(
                "acceptance", "an entry was refused for a halt, and there is none"
            )
        since_ms = request.requested_ms - LEDGER_RETRY_MS
        if code == "ledger_unavailable" and not view.disk_failed_since(since_ms):
            view.report_violation("acceptance", "an entry was refused for a ledger that works")

    def _check_plain_entry(
        self, request: AuditedRequest, response: AuditedResponse, reasons: set[str]
    ) -> None:
        reasons |= ACCOUNT_WIDE_CODES | self.spot.list_shared_limit_codes()
        self.counts["entries checked for acceptance"] += 1
        if any(signed.entry for signed in request.signed):
            return
        code = next(iter(response.codes), None)
        if code not in reasons and not (code == "exchange_error" and request.signed):
            self.view.report_violation(
                "acceptance", f"a valid entry got the response {response.reply}"
            )

    # After every step

    def check(self) -> None:
        view = self.view
        self.protection.check()
        self.lockout.check()
        self.money.check()
        self.owner_limits.check_resting_entries()
        reserve.check_reserve(view, self.books)
        if min(view.get_fault_free_ms(), view.clock() - view.changed_ms) > STOP_REPAIR_TIMEOUT_MS:
            self._check_quiescent_state()

    def _check_quiescent_state(self) -> None:
        view, books = self.view, self.books
        self.counts["quiescent checks"] += 1
        for order in view.account.orders.values():
            if order.cloid not in books.signed_with:
                continue
            if not order.reduce_only and (self.must_halt or self.lockout.must_lock):
                view.report_violation("P5", f"entry {order.oid} still rests in a halt or lockout")
            if books.get_holding(order.coin) is None:
                view.report_violation(
                    "leftovers", f"order {order.oid} has outlived all {order.coin} trades"
                )
        self.protection.check_resting_entries()
        if self.must_halt or self.lockout.must_lock:
            self.spot.check_resting_buys()
        unanswered: list[AuditedRequest | AuditedCall] = [*self._requests, *self._calls]
        for waiting in unanswered:
            if view.clock() - waiting.requested_ms > 60_000:
                view.report_violation("replies", f"{waiting.agent} was never answered")

    def check_flat(self) -> None:
        self.spot.check_flat()
        for holding in self.books.list_open_holdings():
            if any(trade.is_flattened for trade in holding.trades):
                self.view.report_violation("P7", f"{holding.coin} is still open after `flatten`")
