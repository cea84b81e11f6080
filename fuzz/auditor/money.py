"""P3 and P11 in money: what the exchange's true state would lose at its stops, or in a gap."""

from decimal import Decimal
from operator import attrgetter

from fuzz.auditor.caps import ROUNDING_USD, CapAuditor
from fuzz.auditor.evidence import AuditedRequest, Leg
from fuzz.auditor.exchange_view import ExchangeView
from fuzz.auditor.holdings import Holding, sum_worse_sides
from fuzz.auditor.lockout import LockoutAuditor
from fuzz.auditor.positions import ShadowPositions
from fuzz.auditor.protection import STOP_REPAIR_TIMEOUT_MS
from gateway.common.decimals import ZERO
from gateway.paper.order_book import OrderBook

THIN_LEVEL_USD = 20_000  # the largest notional that the exchange gives impact prices for
GAP_RATE = Decimal("0.1")
MAX_EXIT_COST_RATIO = Decimal("1.5")  # to the stated risk
EXPOSURE_TOLERANCE = Decimal("1.001")  # for funding, and for fees that are not booked yet


def compute_slippage_usd(book: OrderBook, mark: Decimal, side: int, size: Decimal) -> Decimal:
    """The cost, beyond the best price, of closing `size` of a position on `side` in one order."""
    is_buy, slippage_usd = side < 0, ZERO
    best_px = book.get_touch_price(is_buy, mark)
    for price, level_size in book.iterate_levels(is_buy, mark):
        filled = min(size, level_size)
        slippage_usd += filled * abs(price - best_px)
        size -= filled
        if not size:
            break
    return slippage_usd + size * best_px * GAP_RATE


class LossAuditor:
    def __init__(
        self, view: ExchangeView, books: ShadowPositions, caps: CapAuditor, lockout: LockoutAuditor
    ) -> None:
        self._view, self._books, self._caps, self._lockout = view, books, caps, lockout
        self._highest_cap_usd = ZERO  # of the portfolio caps that open trades were signed under
        self._checked_ms = 0
        self.worst_stop_loss_pct = ZERO  # of that cap
        self.worst_gap_loss_pct = ZERO  # of equity, at any step

    def check_entry(self, request: AuditedRequest, entry: Leg, stop: Leg) -> None:
        cap_usd = (request.account_limits or self._view.limits).max_portfolio_risk_usd
        earlier_cap_usd = self._highest_cap_usd if self._books.list_open_holdings() else ZERO
        self._highest_cap_usd = max(cap_usd, earlier_cap_usd)
        self._check_gap_loss(request, entry)
        self._check_exit_cost(request, entry, stop)

    def _compute_least_exposure_usd(self, holding: Holding) -> Decimal:
        mark = min(self._view.list_plausible_marks(holding.coin))
        held = min(holding.held, abs(self._view.account.get_position_size(holding.coin)))
        pending = [
            holding.get_pending_size(trade) * min(mark, trade.entry.price)
            for trade in holding.trades
        ]
        return held * mark + sum(pending, ZERO)

    def _check_gap_loss(self, request: AuditedRequest, entry: Leg) -> None:
        view = self._view
        entry_coin = view.get_coin(entry.asset) or ""
        entry_usd = entry.size * min(entry.price, *view.list_plausible_marks(entry_coin))
        amounts = [
            (holding.coin, holding.side, self._compute_least_exposure_usd(holding))
            for holding in self._books.list_open_holdings()
        ]
        exposures = [sum_worse_sides([*amounts, (entry_coin, entry.side, entry_usd)])]
        if view.clock() - self._books.external_changed_ms > view.max_staleness_ms:
            for coin, size in self._books.get_external_sizes().items():
                exposures.append(abs(size) * min(view.list_plausible_marks(coin)))
        equity_usd = self._lockout.compute_max_plausible_equity_usd()
        loss_usd = GAP_RATE * sum(exposures, ZERO)
        for limits, _ in self._caps.list_scopes(self._find_last_decided(request)):
            if limits.max_account_leverage is None:
                continue
            limit_usd = GAP_RATE * limits.max_account_leverage * equity_usd
            if loss_usd > limit_usd * EXPOSURE_TOLERANCE:
                view.report_violation(
                    "P11",
                    f"after an entry, a 10% gap loses {loss_usd:.2f}, and "
                    f"max_account_leverage {limits.max_account_leverage} allows {limit_usd:.2f}",
                )

    def _find_last_decided(self, request: AuditedRequest) -> AuditedRequest:
        """An entry that waits for its sync is signed after later ones, whose limits apply."""
        trades = (trade for holding in self._books.list_open_holdings() for trade in holding.trades)
        requests = filter(None, (trade.signed.request for trade in trades))
        return max((request, *requests), key=attrgetter("decision_number"))

    def may_exceed_leverage(self, request: AuditedRequest, entry_usd: Decimal) -> bool:
        """Whether `max_account_leverage` is a true reason to refuse an entry of `entry_usd`."""
        view, exposure_usd = self._view, entry_usd
        for coin, position in view.account.funds.positions.items():
            exposure_usd += abs(position.size) * max(view.list_plausible_marks(coin))
        for holding in self._books.list_open_holdings():
            mark = max(view.list_plausible_marks(holding.coin))
            for trade in holding.trades:
                exposure_usd += holding.get_pending_size(trade) * max(mark, trade.entry.price)
        equity_usd = self._lockout.compute_min_plausible_equity_usd()
        leverages = [limits.max_account_leverage for limits, _ in self._caps.list_scopes(request)]
        return any(
            leverage and exposure_usd * Decimal("1.01") > leverage * equity_usd
            for leverage in leverages
        )

    def may_exceed_depth(self, coin: str, size: Decimal, risk_usd: Decimal) -> bool:
        """An estimate may be cautious, but a position within the best level costs only the spread.

        `size` is the whole position's, and `risk_usd` only the new entry's.
        """
        book = self._view.books[coin]
        spread_usd = size * (book.get_touch_price(True) - book.get_touch_price(False))
        return (
            size * book.mark > book.level_usd
            or book.level_usd < THIN_LEVEL_USD
            or spread_usd > (MAX_EXIT_COST_RATIO - 1) * risk_usd
        )

    def _check_exit_cost(self, request: AuditedRequest, entry: Leg, stop: Leg) -> None:
        """The market's whole quantity leaves in one order, through the exchange's true depth."""
        view, coin = self._view, self._view.get_coin(entry.asset) or ""
        size, stated_usd = (
            entry.size,
            self._caps.compute_risk_usd(request, entry, entry.price, stop.level),
        )
        allowance_usd = size * stop.level * request.limits.stops.slippage_allowance_pct / 100
        if holding := self._books.get_holding(coin, entry.side):
            size += holding.exposure
            for trade in holding.trades:
                units = trade.max_held + holding.get_pending_size(trade)
                unit_usd = holding.compute_unit_risk(
                    trade.entry.price, trade.stop_px, trade.allowance
                )
                stated_usd += units * unit_usd
                allowance_usd += units * trade.stop_px * trade.allowance
        slippage_usd = min(  # the book moves with the mark, which the gateway sees with a delay
            compute_slippage_usd(view.books[coin], mark, entry.side, size)
            for mark in view.list_plausible_marks(coin)
        )
        cost_usd = stated_usd - allowance_usd + slippage_usd
        if cost_usd > MAX_EXIT_COST_RATIO * stated_usd + ROUNDING_USD:
            view.report_violation(
                "P3",
                f"an exit of {size} {coin} costs {cost_usd:.2f} in the true book, "
                f"and the stated risk is {stated_usd:.2f}",
            )

    def check(self) -> None:
        """Evaluate the true state, if it has changed since the last step."""
        view, books = self._view, self._books
        if view.changed_ms < self._checked_ms or not books.holdings:
            return
        self._checked_ms = view.clock()
        stop_losses, exposure_usd = [], ZERO
        for holding in books.list_open_holdings():
            # A mark that has passed a standing stop is a gap, which P3 does not bound.
            marks = view.list_marks_since(holding.coin, view.clock() - STOP_REPAIR_TIMEOUT_MS)
            risk_usd = holding.compute_min_risk_usd(books.own_stops, marks)
            stop_losses.append((holding.coin, holding.side, risk_usd))
            size = holding.side * view.account.get_position_size(holding.coin)
            exposure_usd += max(ZERO, size) * marks[0]
        stop_loss_usd = sum_worse_sides(stop_losses)
        if (equity_usd := self._lockout.equity_usd) > 0:
            gap_loss_pct = 100 * GAP_RATE * exposure_usd / equity_usd
            self.worst_gap_loss_pct = max(self.worst_gap_loss_pct, gap_loss_pct)
        if view.get_fault_free_ms() < STOP_REPAIR_TIMEOUT_MS or not self._highest_cap_usd:
            return
        stop_loss_pct = 100 * stop_loss_usd / self._highest_cap_usd
        self.worst_stop_loss_pct = max(self.worst_stop_loss_pct, stop_loss_pct)
        if stop_loss_usd > self._highest_cap_usd + ROUNDING_USD:
            view.report_violation(
                "P3",
                f"the stops would lose {stop_loss_usd:.2f} now, "
                f"and max_portfolio_risk_usd is {self._highest_cap_usd}",
            )
