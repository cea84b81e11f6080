"""One websocket's subscriptions, and the frames that each block produces."""

import asyncio
import base64
import zlib
from collections.abc import Callable, Iterator, Sized
from itertools import islice
from operator import attrgetter
from typing import Any

import msgspec

from gateway.model.instrument import is_spot_coin
from gateway.paper import account_summaries, info, market_data, serializers, twap_history
from gateway.paper.info import InfoRequest
from gateway.paper.order_book import OrderBook
from gateway.paper.rate_limiter import ClientUsage
from gateway.paper.records import LedgerUpdate, format_decimal
from gateway.paper.serializers import Json
from gateway.paper.state import Block, ExchangeState
from gateway.protocol.actions import BadRequestError

_FAST_BOOK_LEVELS = 5
_ECHOED_DEFAULTS: dict[str, Json] = {
    "userFills": {"aggregateByTime": False},
    "l2Book": {"nSigFigs": None, "mantissa": None, "fast": False},
}


def _read_all_contexts(read: InfoRequest) -> Json:
    dexes = read.state.get_dexes().items()
    return {
        "ctxs": [[d, [market_data.serialize_context(read.state, b) for b in bs]] for d, bs in dexes]
    }


def _encode_fast_contexts(books: list[OrderBook]) -> str:
    rows = {
        b.market.name: {"markPx": format_decimal(b.mark), "midPx": b.mid and format_decimal(b.mid)}
        for b in books
    }
    packed = zlib.compress(msgspec.json.encode(rows), level=0, wbits=-9)
    return base64.b64encode(packed).decode()


def _read_l2_book(read: InfoRequest) -> Json:
    level_count = _FAST_BOOK_LEVELS if read.query.fast else market_data.BOOK_LEVELS
    return market_data.serialize_l2_book(read.state, read.book, level_count)


def _read_candle(read: InfoRequest) -> Json:
    now_ms = read.state.now_ms
    return market_data.serialize_candles(read.state, read.book, read.interval, now_ms, now_ms)[-1]


def _read_all_states(read: InfoRequest) -> Json:
    state = read.state
    states = [
        [dex, serializers.serialize_clearinghouse_state(state, read.account, dex)]
        for dex in state.get_dexes()
    ]
    return {"user": read.user, "clearinghouseStates": states}


# These channels repeat a whole state, at the interval that `_get_push_interval_ms` gives.
_STATES: dict[str, Callable[[InfoRequest], Any]] = {
    "allMids": lambda r: (
        {"mids": market_data.serialize_mids(r.priced_books)} | ({"dex": r.dex} if r.dex else {})
    ),
    "assetCtxs": lambda r: {"dex": r.dex, "ctxs": info.read_asset_contexts(r)},
    "spotAssetCtxs": lambda r: info.read_spot_contexts(r)[1],
    "webData2": info.read_web_data2,
    "webData3": lambda r: account_summaries.serialize_web_data3(r.state, r.account),
    "twapStates": lambda r: {
        "dex": r.dex,
        "user": r.user,
        "states": twap_history.serialize_running_twaps(r.state, r.account, r.dex),
    },
    "allDexsAssetCtxs": _read_all_contexts,
    "fastAssetCtxs": lambda r: _encode_fast_contexts(list(r.state.by_asset.values())),
    "activeAssetCtx": lambda r: {
        "coin": r.query.coin,
        "ctx": market_data.serialize_context(r.state, r.book),
    },
    "bbo": lambda r: market_data.serialize_bbo(r.state, r.book),
    "l2Book": _read_l2_book,
    "candle": _read_candle,
    "clearinghouseState": lambda r: {
        "dex": r.dex,
        "user": r.user,
        "clearinghouseState": serializers.serialize_clearinghouse_state(r.state, r.account, r.dex),
    },
    "allDexsClearinghouseState": _read_all_states,
    "spotState": lambda r: {
        "user": r.user,
        "spotState": serializers.serialize_spot_state(r.state, r.account),
    },
    "openOrders": lambda r: {"dex": r.dex, "user": r.user, "orders": info.read_frontend_orders(r)},
    "activeAssetData": lambda r: serializers.serialize_active_asset_data(
        r.state, r.account, r.book
    ),
}
# In the order in which the exchange sends one block's events, each with the rows that it reads.
_EVENT_ROWS: dict[str, Callable[[Block], Sized]] = {
    "trades": attrgetter("fills"),
    "userEvents": lambda block: block.fills or block.fundings,
    "userFills": attrgetter("fills"),
    "userTwapSliceFills": attrgetter("fills"),
    "userTwapHistory": attrgetter("twap_updates"),
    "orderUpdates": attrgetter("order_updates"),
    "userHistoricalOrders": attrgetter("order_updates"),
    "notification": lambda _: (),
    "userFundings": attrgetter("fundings"),
    "userNonFundingLedgerUpdates": attrgetter("transfers"),
}
_EVENTS = tuple(_EVENT_ROWS)


def _serialize_funding(entry: LedgerUpdate) -> Json:
    return {"time": entry.time_ms} | {k: v for k, v in entry.delta.items() if k != "type"}


def _events(read: InfoRequest, block: Block) -> Iterator[Any]:
    if read.type == "trades":
        if trades := [
            market_data.serialize_trade(fill)
            for fill in block.fills
            if fill.coin == read.query.coin
        ]:
            yield trades
        return
    user = read.user
    fills = [fill for fill in block.fills if fill.user == user]
    fundings = [_serialize_funding(entry) for entry in block.fundings if entry.user == user]
    match read.type:
        case "userEvents":
            if fills:
                yield {"fills": info.serialize_fills(read, fills)}
            yield from ({"funding": funding} for funding in fundings)
        case "userFills" if fills:
            yield {"user": user, "fills": info.serialize_fills(read, fills)}
        case "userTwapSliceFills" if slices := info.serialize_twap_slices(fills):
            yield {"user": user, "twapSliceFills": slices}
        case "userTwapHistory":
            if updates := [update for update in block.twap_updates if update.user == user]:
                yield {"user": user, "history": twap_history.serialize_twap_updates(updates)}
        case "userFundings" if fundings:
            yield {"user": user, "fundings": fundings}
        case "userHistoricalOrders":
            if orders := [order for order in block.order_updates if order.user == user]:
                yield {"user": user, "orderHistory": info.serialize_order_history(orders)}
        case "orderUpdates":
            if orders := [order for order in block.order_updates if order.user == user]:
                yield [
                    serializers.serialize_with_status(
                        order, serializers.serialize_basic_order(order)
                    )
                    for order in orders
                ]
        case "userNonFundingLedgerUpdates":
            if rows := [
                serializers.serialize_ledger_update(entry)
                for entry in block.transfers
                if entry.user == user
            ]:
                yield {"user": user, "nonFundingLedgerUpdates": rows}


def _build_snapshot(read: InfoRequest) -> Any:
    """The first frame, if the channel has one. Raises if the subscription is not valid."""
    if read.type in _STATES:
        return _STATES[read.type](read)
    if read.type not in _EVENTS:
        raise BadRequestError("unknown subscription type")
    if read.type == "trades":
        return read.book and None
    account, head = read.account, {"isSnapshot": True, "user": read.user}

    def latest(rows: Any) -> list[Any]:
        return list(islice(reversed(rows), read.state.unknowns.snapshot_row_count))[::-1]

    match read.type:
        case "userFills":
            return head | {"fills": info.serialize_fills(read, latest(account.fills))}
        case "userTwapSliceFills":
            return head | {"twapSliceFills": info.serialize_twap_slices(latest(account.fills))}
        case "userTwapHistory":
            updates = latest(account.funds.twap_history)
            return head | {"history": twap_history.serialize_twap_updates(updates)}
        case "userHistoricalOrders":
            orders = latest(account.order_updates)
            return head | {"orderHistory": info.serialize_order_history(orders)}
        case "userFundings":
            return head | {
                "fundings": [_serialize_funding(entry) for entry in latest(account.fundings)]
            }
        case "userNonFundingLedgerUpdates":
            rows = [
                serializers.serialize_ledger_update(entry) for entry in latest(account.transfers)
            ]
            return head | {"nonFundingLedgerUpdates": rows}
    return None


def _get_push_interval_ms(read: InfoRequest) -> int | None:
    """`None` for a channel that is pushed whenever it changes."""
    limits = read.state.limits
    match read.type:
        case "activeAssetCtx":
            return limits.active_push_ms
        case "l2Book" if read.query.fast:
            return limits.active_push_ms
        case "allMids":  # every 2 s, where the other price channels take 5 s
            return limits.price_push_ms and limits.price_push_ms * 2 // 5
        case "assetCtxs" | "spotAssetCtxs" | "allDexsAssetCtxs" | "fastAssetCtxs" | "l2Book":
            return limits.price_push_ms
        case "bbo" | "candle":
            return None
    return limits.state_push_ms


def _get_channel(read: InfoRequest) -> str:
    is_spot_context = read.type == "activeAssetCtx" and is_spot_coin(read.query.coin or "")
    return "activeSpotAssetCtx" if is_spot_context else read.type


def _get_tracked_user(read: InfoRequest) -> str | None:
    return read.user if read.query.user else None


def _has_account_changed(read: InfoRequest, block: Block) -> bool:
    return bool(read.query.user) and read.user in block.accounts


def _has_book_changed(read: InfoRequest, block: Block) -> bool:
    if read.query.coin:
        return read.query.coin in block.books
    return bool(block.books) and read.type != "openOrders"


class Subscriptions:
    def __init__(
        self,
        state: ExchangeState,
        push: Callable[[str, Any], None],
        traffic: ClientUsage,
        advance_clock: Callable[[], None],
    ) -> None:
        self._state = state
        self._push = push
        self._traffic = traffic
        self._advance_clock = advance_clock
        self._states: dict[bytes, InfoRequest] = {}
        self._events: dict[bytes, InfoRequest] = {}
        self._timers: dict[bytes, asyncio.TimerHandle] = {}  # of the states that have an interval

    def change(self, method: str, fields: Json) -> None:
        fields_json = msgspec.json.encode(fields).decode()
        try:
            read = InfoRequest(self._state, fields)
            first = _build_snapshot(read)
        except BadRequestError, info.UnknownMarketError:
            self._push("error", f"Invalid subscription {fields_json}")
            return
        key = msgspec.json.encode(read.query).lower()
        subscribing = method == "subscribe"
        if subscribing == (key in self._states or key in self._events):
            self._push("error", f"Already {method}d: {fields_json}")
            return
        if not subscribing:
            self._remove(key)
        elif error := self._add(key, read):
            self._push("error", error)
            return
        echo = _ECHOED_DEFAULTS.get(read.type, {}) | fields
        self._push("subscriptionResponse", {"method": method, "subscription": echo})
        if subscribing and first is not None:
            self._push(_get_channel(read), first)

    def close(self) -> None:
        for key in [*self._states, *self._events]:
            self._remove(key)

    def _add(self, key: bytes, read: InfoRequest) -> str | None:
        """Returns the error text if the subscription is refused."""
        user = _get_tracked_user(read)
        if user and self._state.faults.should_fire("refused_subscription"):
            return "Cannot track more than 15 total users."
        if error := self._traffic.add_subscription(user):
            return error
        if read.type not in _STATES:
            events = [*self._events.items(), (key, read)]
            self._events = dict(sorted(events, key=lambda pair: _EVENTS.index(pair[1].type)))
            return None
        self._states[key] = read
        if interval_ms := _get_push_interval_ms(read):
            is_offset = read.type == "spotState" and not self._state.unknowns.spot_state_in_phase
            self._schedule_push(key, interval_ms // 2 if is_offset else interval_ms)
        return None

    def _remove(self, key: bytes) -> None:
        read = self._states.pop(key, None) or self._events.pop(key)
        self._traffic.remove_subscription(_get_tracked_user(read))
        if timer := self._timers.pop(key, None):
            timer.cancel()

    def _schedule_push(self, key: bytes, delay_ms: int) -> None:
        loop = asyncio.get_running_loop()
        self._timers[key] = loop.call_later(delay_ms / 1000, self._push_on_interval, key)

    def _push_on_interval(self, key: bytes) -> None:
        read = self._states[key]
        if interval_ms := _get_push_interval_ms(read):
            self._schedule_push(key, interval_ms)
        else:
            del self._timers[key]
        self._advance_clock()
        self._push_state(read)

    def _push_state(self, read: InfoRequest) -> None:
        self._push(_get_channel(read), _STATES[read.type](read))

    # A push can close the connection and so empty the dicts: the loops below run over copies.

    def heartbeat(self) -> None:
        for key, read in list(self._states.items()):
            if key not in self._timers:
                self._push_state(read)

    def on_block(self, block: Block) -> None:
        faults = self._state.faults
        for read in list(self._events.values()) if block.accounts else ():
            for data in _events(read, block) if _EVENT_ROWS[read.type](block) else ():
                if not faults.should_fire("missing_event"):
                    for _ in range(1 + faults.should_fire("repeated_event")):
                        self._push("user" if read.type == "userEvents" else read.type, data)
        pushes_on_change = self._state.unknowns.state_pushes_on_change
        for key, read in list(self._states.items()):
            if block.pushes_all_states:
                is_due = True
            elif key in self._timers:
                is_due = pushes_on_change and _has_account_changed(read, block)
            else:
                is_due = _has_account_changed(read, block) or _has_book_changed(read, block)
            if is_due:
                self._push_state(read)
