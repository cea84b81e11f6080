"""P3 and P4: risk within the caps, and the caps less the decay."""

from collections import defaultdict, deque
from collections.abc import Iterator
from decimal import Decimal

from fuzz.auditor.evidence import AuditedRequest, Leg, PolicyLimits, SignedAction
from fuzz.auditor.exchange_view import RECOVERY_MS, ExchangeView
from fuzz.auditor.holdings import Holding, ShadowTrade, sum_worse_sides
from fuzz.auditor.lockout import LockoutAuditor
from fuzz.auditor.owner_limits import apply_equity_shares, apply_market_limits
from fuzz.auditor.positions import ShadowPositions
from gateway.common.decimals import ZERO
from gateway.paper.records import PaperFill

ROUNDING_USD = Decimal("0.0001")
EQUITY_TOLERANCE = Decimal("1.001")  # for funding, and for fees that are not booked yet
LATE_BOOKING_MS = 5000  # a late-booked loss may start to decay this much later


def compute_headroom(
    limits: PolicyLimits, decay_usd: Decimal, market_risk_usd: Decimal, total_risk_usd: Decimal
) -> dict[str, Decimal]:
    """Return each cap's headroom for one more entry."""
    portfolio_usd = max(ZERO, limits.max_portfolio_risk_usd - decay_usd)
    return {
        "trade": max(ZERO, limits.max_risk_per_trade_usd - decay_usd),
        "market": portfolio_usd * limits.max_market_risk_pct / 100 - market_risk_usd,
        "portfolio": portfolio_usd - total_risk_usd,
    }


def _sum_risk_before_entry(
    amounts: list[tuple[str, int, Decimal]], coin: str, side: int
) -> Decimal:
    """Return the risk that an entry adds to: its own side, and other coins' worse sides."""
    return sum_worse_sides(amount for amount in amounts if amount[:2] != (coin, -side))


def compute_decayed_loss(loss_usd: Decimal, age_ms: int, limits: PolicyLimits) -> Decimal:
    return loss_usd * max(ZERO, 1 - max(0, age_ms) / (limits.loss_decay_minutes * 60_000))


class CapAuditor:
    def __init__(self, view: ExchangeView, books: ShadowPositions, lockout: LockoutAuditor) -> None:
        self._view, self._books, self._lockout = view, books, lockout
        self._undelivered: defaultdict[str, deque[int]] = defaultdict(deque)
        self._delivered_ms: dict[int, int] = {}

    def on_fill(self, fill: PaperFill) -> None:
        self._undelivered[fill.coin].append(fill.tid)

    def on_fills_delivered(self, tids: list[int]) -> None:
        """A fill can be booked once it and all before it in its market have been delivered."""
        delivered = set(tids)
        for waiting in self._undelivered.values():
            while waiting and waiting[0] in delivered:
                self._delivered_ms[waiting.popleft()] = self._view.clock()

    def is_known(self, fill: PaperFill) -> bool:
        view, now_ms = self._view, self._view.clock()
        delivered_ms = self._delivered_ms.get(fill.tid, 0)
        is_delivered = view.started_ms <= delivered_ms < now_ms - view.signing_delay_ms
        return is_delivered or now_ms - fill.time_ms > view.max_staleness_ms

    def list_scopes(self, request: AuditedRequest) -> Iterator[tuple[PolicyLimits, str | None]]:
        yield request.account_limits or self._view.limits, None
        yield request.limits, request.agent

    def _list_market_scopes(
        self, request: AuditedRequest, coin: str, equity_usd: Decimal
    ) -> Iterator[tuple[PolicyLimits, str | None]]:
        for limits, agent in self.list_scopes(request):
            yield apply_equity_shares(apply_market_limits(limits, coin), equity_usd), agent

    def compute_risk_usd(
        self, request: AuditedRequest, entry: Leg, entry_px: Decimal, stop_px: Decimal
    ) -> Decimal:
        coin = self._view.get_coin(entry.asset) or ""
        allowance = request.limits.stops.slippage_allowance_pct / 100
        holding = Holding(self._view, coin, request.agent, entry.side)
        return entry.size * holding.compute_unit_risk(entry_px, stop_px, allowance)

    def _compute_added_risk_usd(self, holding: Holding, trade: ShadowTrade) -> Decimal:
        """An entry that waited for its sync may already have a tighter stop on the exchange."""
        marks, own_stops = self._view.list_plausible_marks(holding.coin), self._books.own_stops
        before_usd = holding.compute_min_risk_usd(own_stops, marks)
        holding.trades.append(trade)
        after_usd = holding.compute_min_risk_usd(own_stops, marks)
        holding.trades.pop()
        return after_usd - before_usd - ROUNDING_USD

    def check_entry(
        self, signed: SignedAction, request: AuditedRequest, entry: Leg, stop: Leg
    ) -> None:
        view, books, now_ms = self._view, self._books, self._view.clock()
        risk_usd = self.compute_risk_usd(request, entry, entry.price, stop.level) - ROUNDING_USD
        if request.risk_limit_usd is not None and risk_usd > request.risk_limit_usd:
            view.report_violation(
                "P3", f"an entry risks {risk_usd:.4f}, past its {request.risk_limit_usd}"
            )
        used = {
            holding: holding.compute_min_risk_usd(
                books.own_stops, view.list_plausible_marks(holding.coin)
            )
            for holding in books.list_open_holdings()
        }
        coin = view.get_coin(entry.asset) or ""
        here = books.find_holding(coin, entry.side)
        market_risk_usd, added_usd = used[here] if here else ZERO, risk_usd
        if here and any(order.placed_ms > request.decided_ms for order in here.list_stops()):
            allowance = request.limits.stops.slippage_allowance_pct / 100
            trade = ShadowTrade(signed, entry, request.agent, stop.level, stop.level, allowance)
            added_usd = min(risk_usd, self._compute_added_risk_usd(here, trade))
        equity_usd = self._lockout.compute_max_plausible_equity_usd() * EQUITY_TOLERANCE
        for limits, agent in self._list_market_scopes(request, coin, equity_usd):
            amounts = [
                (holding.coin, holding.side, usd)
                for holding, usd in used.items()
                if agent in (None, holding.agent)
            ]
            total_risk_usd, decay_usd = _sum_risk_before_entry(amounts, coin, entry.side), ZERO
            for loss in books.losses:
                if agent in (None, loss.agent):
                    weight_usd = compute_decayed_loss(
                        loss.min_usd, now_ms - loss.fill.time_ms, limits
                    )
                    if self.is_known(loss.fill):
                        decay_usd += weight_usd
                    else:  # either the loss is booked, or its risk is still reserved
                        closed_side = -1 if loss.fill.is_buy else 1
                        unbooked_usd = min(weight_usd, loss.released_usd)
                        amounts.append((loss.fill.coin, closed_side, unbooked_usd))
            plain = compute_headroom(limits, ZERO, market_risk_usd, total_risk_usd)
            for cap, headroom_usd in compute_headroom(
                limits,
                decay_usd,
                market_risk_usd,
                _sum_risk_before_entry(amounts, coin, entry.side),
            ).items():
                if (risk_usd if cap == "trade" else added_usd) > headroom_usd:
                    view.report_violation(
                        "P3" if risk_usd > plain[cap] else "P4",
                        f"an entry risks {risk_usd:.4f}, and {agent or 'the account'}'s {cap} cap "
                        f"leaves {headroom_usd:.4f} (decay {decay_usd:.4f}, "
                        f"open {total_risk_usd:.4f})",
                    )

    def compute_min_headroom_usd(self, request: AuditedRequest, coin: str, side: int) -> Decimal:
        """Return the risk that fits every cap under any attribution of exits to trades."""
        books, now_ms = self._books, self._view.clock()
        used = {holding: holding.compute_max_risk_usd() for holding in books.list_open_holdings()}
        market_risks_usd = {
            holding.side: usd for holding, usd in used.items() if holding.coin == coin
        }
        results = [] if request.risk_limit_usd is None else [request.risk_limit_usd]
        equity_usd = self._lockout.compute_min_plausible_equity_usd() / EQUITY_TOLERANCE
        for limits, agent in self._list_market_scopes(request, coin, equity_usd):
            amounts = [
                (holding.coin, holding.side, usd)
                for holding, usd in used.items()
                if agent in (None, holding.agent)
            ]
            decay_usd = ZERO
            for loss in books.losses:
                if agent in (None, loss.agent):
                    age_ms = now_ms - loss.fill.time_ms
                    delivered_ms = self._delivered_ms.get(loss.fill.tid, now_ms)
                    is_prompt = self._view.get_fault_free_ms() + RECOVERY_MS > age_ms
                    late_ms = delivered_ms - loss.fill.time_ms + 1 if is_prompt else LATE_BOOKING_MS
                    decay_usd += compute_decayed_loss(loss.max_usd, age_ms - late_ms, limits)
            for filled_side in (side, -side):
                headrooms = compute_headroom(
                    limits,
                    decay_usd,
                    market_risks_usd.get(filled_side, ZERO),
                    _sum_risk_before_entry(amounts, coin, filled_side),
                )
                # The opposite side matters only if it is itself past a cap.
                results += [usd for usd in headrooms.values() if filled_side == side or usd < 0]
        return min(results) - ROUNDING_USD
