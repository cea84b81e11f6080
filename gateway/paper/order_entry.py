"""The `order` action: batch validation, the three groupings, and order placement."""

from decimal import Decimal
from typing import Any

from gateway.common.decimals import ZERO
from gateway.model.instrument import (
    MAX_OPEN_ORDERS,
    MIN_ORDER_USD,
    PRICE_DECIMALS,
    Market,
    OutcomeMarket,
    SpotMarket,
)
from gateway.paper import dex_funding, margin, matching, spot_balances
from gateway.paper.account import PaperAccount
from gateway.paper.order_book import OrderBook, crosses_price
from gateway.paper.records import ActionRejectedError, PaperOrder, format_decimal
from gateway.paper.state import ExchangeState
from gateway.protocol.actions import PlaceOrders, WireOrder, normalize_address

Status = dict[str, Any] | str
Rejection = tuple[str, str]  # the order's final status, and the error in the reply

IMMEDIATE = ("Ioc", "FrontendMarket")
BAD_TRIGGER = ("badTriggerPxRejected", "Invalid TP/SL price.")
TOO_SMALL = ("minTradeNtlRejected", "Order must have minimum value of $10.")
NOT_REDUCING = ("reduceOnlyRejected", "Reduce only order would increase position.")
_NO_MATCH = ("iocCancelRejected", "Order could not immediately match against any resting orders.")
_NO_LIQUIDITY = ("marketOrderNoLiquidityRejected", "No liquidity available for market order.")
_NO_MARGIN = ("perpMarginRejected", "Insufficient margin to place order.")
_NO_BALANCE = ("insufficientSpotBalanceRejected", "Insufficient spot balance")
_SPOT_TOO_SMALL = ("minTradeNtlRejected", "Order must have minimum value of 10 USDC.")
_PAST_TIER = (
    "perpMaxPositionRejected",
    "Order would cause position to exceed margin tier limit at current leverage",
)
MAX_PRICE_DISTANCE = Decimal("0.8")
_MAX_PRICE = Decimal(10) ** 12


def get_book(state: ExchangeState, asset: int) -> OrderBook:
    if asset not in state.by_asset:
        raise ActionRejectedError(f"Invalid asset {asset}")
    return state.by_asset[asset]


def get_any_book(state: ExchangeState, asset: int) -> OrderBook:
    """Like `get_book`, for the actions that spot pairs and outcomes take too."""
    return state.spot_by_asset.get(asset) or get_book(state, asset)


def is_valid_price(market: Market, price: Decimal) -> bool:
    return 0 < price < _MAX_PRICE and market.round_price(price, up=False) == price


def get_payload_error(
    state: ExchangeState, wire: WireOrder, *, may_be_zero: bool = False
) -> str | None:
    """Return an error that does not depend on the account. It fails the whole batch."""
    book = get_any_book(state, wire.asset)
    market, price, size = book.market, Decimal(wire.price), Decimal(wire.size)
    if market.delisted:
        return f"Trading is halted. asset={wire.asset}"
    if not size and not may_be_zero:
        return "Order has zero size."
    if market.round_size(size) != size:
        return "Order has invalid size."
    if isinstance(market, SpotMarket):
        if wire.kind.trigger:
            return "Placing trigger orders is not enabled on spot trading yet."
        if wire.reduce_only:
            return "Reduce-only is invalid for spot trading."
    elif not price or price.scaleb(PRICE_DECIMALS - market.size_decimals) % 1:
        return "Order has invalid price."
    if not is_valid_price(market, price):
        return f"Price must be divisible by tick size. asset={wire.asset}"
    if isinstance(market, OutcomeMarket):
        return "Order has invalid price." if price >= 1 else None
    if wire.kind.limit and abs(price - book.mark) > book.mark * MAX_PRICE_DISTANCE:
        return "Order price cannot be more than 80% away from the reference price"
    return None


def check_post_only(state: ExchangeState, wires: list[WireOrder]) -> None:
    for wire in wires if state.post_only else ():
        limit = wire.kind.limit
        if not (limit.tif == "Alo" if limit else state.unknowns.post_only_accepts_triggers):
            raise ActionRejectedError(
                "Only post-only orders allowed immediately after a network upgrade"
            )


def create_order(state: ExchangeState, account: PaperAccount, wire: WireOrder) -> PaperOrder:
    size, coin = Decimal(wire.size), get_any_book(state, wire.asset).market.name
    order = PaperOrder(
        oid=state.allocate_oid(),
        user=account.address,
        coin=coin,
        is_buy=wire.is_buy,
        limit_px=Decimal(wire.price),
        size=size,
        original_size=size,
        reduce_only=wire.reduce_only,
        placed_ms=state.now_ms,
        cloid=wire.cloid and wire.cloid.lower(),
    )
    if trigger := wire.kind.trigger:
        order.tpsl, order.is_market = trigger.tpsl, trigger.is_market
        order.trigger_px = Decimal(trigger.trigger_px)
    elif wire.kind.limit:
        order.tif = wire.kind.limit.tif
    return order


def place_orders(state: ExchangeState, account: PaperAccount, action: PlaceOrders) -> list[Status]:
    wires, grouping = action.orders, action.grouping
    check_post_only(state, wires)
    if grouping == "normalTpsl":
        _check_bracket(state, wires)
    elif grouping == "positionTpsl":
        _check_triggers(wires, wires[0].asset, wires[0].is_buy)
    elif grouping != "na":
        raise ActionRejectedError("Insufficient delegatable balance for priority order")
    builder_rate = _get_builder_rate(account, action)
    for wire in wires:
        may_be_zero = grouping != "na" and wire.kind.trigger is not None
        if error := get_payload_error(state, wire, may_be_zero=may_be_zero):
            return [{"error": error}]
    orders = [create_order(state, account, wire) for wire in wires]
    for order in orders:
        order.builder_rate = builder_rate
    if grouping == "na":
        return [place_order(state, order) for order in orders]
    triggers = [order for order in orders if order.tpsl]
    if len(triggers) == 2:
        triggers[0].sibling, triggers[1].sibling = triggers[1].oid, triggers[0].oid
    if grouping == "normalTpsl":
        return _place_bracket(state, orders[0], triggers)
    return _place_position_triggers(state, account, triggers)


def _get_builder_rate(account: PaperAccount, action: PlaceOrders) -> Decimal:
    if action.builder is None:
        return ZERO
    rate = Decimal(action.builder.fee_tenths_bp) / 100_000
    if rate > account.funds.builder_max_rates.get(normalize_address(action.builder.address), ZERO):
        raise ActionRejectedError("Builder fee has not been approved.")
    return rate


def _check_bracket(state: ExchangeState, wires: list[WireOrder]) -> None:
    parent, *children = wires
    if parent.kind.trigger:
        raise ActionRejectedError("Main order cannot be trigger order.")
    _check_triggers(children, parent.asset, not parent.is_buy)
    sizes = {Decimal(wire.size) for wire in wires}
    if len(sizes) > 1 and not state.unknowns.child_size_may_differ:
        raise ActionRejectedError("TP/SL order has unexpected size.")


def _check_triggers(wires: list[WireOrder], asset: int, is_buy: bool) -> None:
    if len(wires) > 2:
        raise ActionRejectedError("Unexpected number of trigger orders.")
    for wire in wires:
        if not wire.kind.trigger or (wire.asset, wire.is_buy) != (asset, is_buy):
            raise ActionRejectedError("Trigger order has unexpected type, asset or side.")
        if not wire.reduce_only:
            raise ActionRejectedError("TP/SL order must be reduce only.")


def _place_bracket(
    state: ExchangeState, parent: PaperOrder, children: list[PaperOrder]
) -> list[Status]:
    account, book = state.accounts[parent.user], state.books[parent.coin]
    if state.unknowns.bad_child_rejects_parent:
        for child in children:
            if not _is_valid_trigger(state, book, child):
                return [reject_order(state, parent, BAD_TRIGGER)]
    parent.children = tuple(child.oid for child in children)
    statuses = [place_order(state, parent)]
    filled = parent.original_size - parent.size
    resting = parent.oid in account.orders
    if not resting and not filled:
        return statuses
    rule = "full_size" if resting or not parent.size else state.unknowns.partial_ioc_children
    for child in children:
        child.parent = parent.oid if resting else None
        if rule == "filled_size":
            child.size = child.original_size = min(child.size, filled)
        status = place_order(state, child, parent_size=parent.original_size if resting else filled)
        if child.oid in account.orders:
            status = "waitingForFill" if resting else "waitingForTrigger"
            if rule == "cancelled":  # the reply does not report this
                state.finish_order(child, "canceled")
        statuses.append(status)
    return statuses


def _place_position_triggers(
    state: ExchangeState, account: PaperAccount, orders: list[PaperOrder]
) -> list[Status]:
    older = []
    if state.unknowns.position_stop_replaces_older:
        older = [o for o in account.working[orders[0].coin].stops.values() if o.is_position_tpsl]
    statuses: list[Status] = []
    for order in orders:
        order.is_position_tpsl = True
        status = place_order(state, order)
        if order.oid in account.orders:
            status = "waitingForTrigger"
            for older_order in older:
                if older_order.tpsl == order.tpsl and older_order.oid in account.orders:
                    state.finish_order(older_order, "canceled")
        statuses.append(status)
    return statuses


def reject_order(state: ExchangeState, order: PaperOrder, rejection: Rejection) -> Status:
    state.finish_order(order, rejection[0])
    return {"error": f"{rejection[1]} asset={state.books[order.coin].market.asset}"}


def place_order(
    state: ExchangeState, order: PaperOrder, parent_size: Decimal | None = None
) -> Status:
    """Validate and execute `order`. `parent_size` is set for a bracket's child."""
    account, book = state.accounts[order.user], state.books[order.coin]
    rejection = _check_account(state, account, order)
    if order.trigger_px is not None:
        rejection = rejection or _check_trigger(state, account, book, order, parent_size)
    else:
        rejection = rejection or check_limit_order(state, account, book, order)
    if rejection:
        return reject_order(state, order, rejection)
    identifiers = {"oid": order.oid, "cloid": order.cloid} if order.cloid else {"oid": order.oid}
    state.emit_order_update(order, "open")
    if order.trigger_px is not None:
        state.index_order(order)
        return {"resting": identifiers}
    size, immediate = order.size, order.tif in IMMEDIATE
    max_size = size
    reaches = crosses_price(order, book.get_touch_price(order.is_buy))
    if immediate and reaches and size > book.market.lot and state.faults.should_fire("partial_ioc"):
        max_size = matching.draw_partial_size(state, book, size)
    traded_usd = execute_order(state, order, max_size, rests=not immediate)
    if immediate and not traded_usd:  # it matched only the account's own orders
        return {"error": f"{_NO_MATCH[1]} asset={book.market.asset}"}
    if order.oid in account.orders or not traded_usd:
        return {"resting": identifiers}
    filled = size - order.size
    average = (traded_usd / filled).quantize(book.market.get_tick_size(book.mark) / 100)
    return {
        "filled": {"totalSz": format_decimal(filled), "avgPx": format_decimal(average)}
        | identifiers
    }


def execute_order(
    state: ExchangeState,
    order: PaperOrder,
    max_size: Decimal,
    *,
    rests: bool,
    reference_px: Decimal | None = None,
) -> Decimal:
    """Trade an accepted order, then rest or end what is left. Returns the USD traded."""
    account = state.accounts[order.user]
    start = account.get_position_size(order.coin)
    traded_usd = matching.match_taker_order(state, order, max_size, reference_px=reference_px)
    if not order.size:
        matching.complete_order(state, order)
    elif rests:
        state.index_order(order)
    else:
        state.finish_order(order, "filled" if traded_usd else "canceled")
    if traded_usd:
        matching.cancel_orders_after_fills(state, order, start)
    elif order.reduce_only:
        matching.trim_exits(state, account, order.coin)
    return traded_usd


def _check_account(
    state: ExchangeState, account: PaperAccount, order: PaperOrder
) -> Rejection | None:
    count = len(account.orders)
    if not state.unknowns.dormant_orders_count:
        count -= account.dormant_count
    cap = min(5000, MAX_OPEN_ORDERS + int(account.funds.volume_usd) // 5_000_000)
    if count >= (MAX_OPEN_ORDERS if order.reduce_only or order.tpsl else cap):
        return "tooManyOpenOrdersRejected", "Too many open orders."
    if state.unknowns.refuses_repeated_cloid and order.cloid in account.by_cloid:
        order.cloid = None  # the first order keeps the cloid
        return "rejected", "Duplicate cloid."
    return None


def _is_valid_trigger(state: ExchangeState, book: OrderBook, order: PaperOrder) -> bool:
    unknowns, trigger_px = state.unknowns, order.trigger_px or ZERO
    checks_limit = order.is_market and unknowns.market_trigger_checks_limit
    return (
        is_valid_price(book.market, trigger_px)
        and (not checks_limit or crosses_price(order, trigger_px))
        and (unknowns.accepts_crossed_trigger or order.dormant or not book.has_reached(order))
    )


def _check_trigger(
    state: ExchangeState,
    account: PaperAccount,
    book: OrderBook,
    order: PaperOrder,
    parent_size: Decimal | None,
) -> Rejection | None:
    if not _is_valid_trigger(state, book, order):
        return BAD_TRIGGER
    if order.size and order.size * (order.trigger_px or ZERO) < MIN_ORDER_USD:
        whole = parent_size or account.get_reducible_size(order.coin, order.is_buy)
        exempt = state.unknowns.small_stop_executes or 0 < whole <= order.size
        if not (order.reduce_only and exempt):
            return TOO_SMALL
    if order.tpsl == "sl" and state.faults.should_fire("stop_rejected"):
        return BAD_TRIGGER
    return None


def check_limit_order(
    state: ExchangeState, account: PaperAccount, book: OrderBook, order: PaperOrder
) -> Rejection | None:
    """Validate an order before matching. Clamp a reduce-only order to the position."""
    reducible_size = account.get_reducible_size(order.coin, order.is_buy)
    if order.reduce_only:
        if not reducible_size:
            return NOT_REDUCING
        order.size = order.original_size = min(order.size or reducible_size, reducible_size)
    fired = order.tpsl is not None
    exempt = order.size == reducible_size or (fired and state.unknowns.small_stop_executes)
    is_judged_at_mark = fired or state.unknowns.minimum_at_mark
    value_usd = order.size * (book.mark if is_judged_at_mark else order.limit_px)
    if value_usd < MIN_ORDER_USD and not (order.reduce_only and exempt):
        return _SPOT_TOO_SMALL if isinstance(book.market, SpotMarket) else TOO_SMALL
    if isinstance(book.market, SpotMarket):
        if not spot_balances.has_balance(state, account, book.market, order):
            return _NO_BALANCE
    elif order.size > reducible_size:
        held = account.get_position_size(order.coin) + (order.size if order.is_buy else -order.size)
        leverage = margin.get_leverage(account, book.market).value
        has_margin = margin.can_place(state, account, book, order)
        if not (has_margin or dex_funding.fund_order(state, account, book, order)):
            return _NO_MARGIN
        if not margin.tier_allows(book.market, abs(held) * book.mark, leverage):
            return _PAST_TIER
    matches = book.is_liquid and crosses_price(order, book.get_best_price(order.is_buy))
    if order.tif == "Alo" and matches:
        bbo = "@".join(format_decimal(book.get_best_price(is_buy)) for is_buy in (False, True))
        return "badAloPxRejected", f"Post only order would have immediately matched, bbo was {bbo}."
    if order.tif in IMMEDIATE and not matches:
        return _NO_LIQUIDITY if order.tif == "FrontendMarket" and not book.is_liquid else _NO_MATCH
    return None
