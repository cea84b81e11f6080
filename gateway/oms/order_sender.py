"""Records, signs and sends an action, then records the reply. The only user of the wallet."""

import asyncio
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import msgspec

from gateway.common.clock import DAY_MS
from gateway.common.decimals import ZERO
from gateway.exchange.errors import ExchangeError, RequestRejectedError
from gateway.exchange.interface import ExchangeClient
from gateway.model.account import RuntimeStatus
from gateway.model.account_identity import AccountIdentity
from gateway.model.events import Report, Reported, Signed
from gateway.model.instrument import is_spot_coin
from gateway.model.order import UNACKNOWLEDGED_STATUSES, Order, Role, Status
from gateway.model.rejection import Code, Refusal
from gateway.oms.action_queue import ActionQueue, Placement
from gateway.oms.allowance_alerts import AllowanceAlerts
from gateway.oms.event_store import EventStore
from gateway.oms.results import (
    ActionResult,
    CancelledResult,
    ExchangeRejection,
    Failure,
    FilledResult,
    ItemResult,
    RestingResult,
    is_unknown,
)
from gateway.oms.retransmission import NONCE_SPENT, transmit_until_answered
from gateway.oms.tags import Tags
from gateway.protocol.actions import Cancel, CancelByCloid, CloidRef, TradingAction, TwapCancel
from gateway.protocol.signing import Wallet
from gateway.risk import allowance
from gateway.risk.checks.account import build_ledger_refusal
from gateway.risk.decision import Batch, build_batch
from gateway.risk.engine import count_items

MAX_CONGESTION_MS = 15_000
ACTION_LIFE_MS = 8000  # an entry was priced at its decision, so it must not run much later
EXIT_LIFE_MS = 2 * MAX_CONGESTION_MS  # stops, exits and cancels
# A spot sale is not reduce-only, so its tokens cannot be sold again while it may still run.
SALE_LIFE_MS = MAX_CONGESTION_MS + 7000  # allows one retransmission
UNSYNCED_SALE_LIFE_MS = 3000  # if its record may be lost; each start waits this long
SALE_SYNC_TIMEOUT_SECONDS = 0.5
ENTRY_REPLY_TIMEOUT_SECONDS = 5  # then the stop monitor stops relying on its stop
_WALLET_ERRORS = ("does not exist", "Must deposit before")
_EXPIRED = "already expired"
_THROTTLED = re.compile(r"Too many cumulative requests sent(?: \((\d{1,18}) > (\d{1,18})\))?")
_CANCELS = Cancel, CancelByCloid, TwapCancel
_ACCEPTED_RESULTS = FilledResult, RestingResult
NO_REPLY_REFUSAL = Refusal(
    Code.OUTCOME_UNKNOWN,
    "the exchange did not answer, so this may or may not have run; "
    "check orders and positions before sending it again",
)


def get_expiry_ms(health: RuntimeStatus, order: Order) -> int:
    """Return the time after which the action that carried the unanswered `order` cannot run."""
    life_ms = ACTION_LIFE_MS if order.role is Role.ENTRY else EXIT_LIFE_MS
    if is_spot_coin(order.market):
        life_ms = min(life_ms, SALE_LIFE_MS)
    return min(order.changed_ms + life_ms, health.action_expiry_ms.get(order.cloid, 2**63))


class OrderSender:
    def __init__(
        self,
        identity: AccountIdentity,
        wallet: Wallet,
        client: ExchangeClient,
        event_store: EventStore,
    ) -> None:
        self._identity, self._wallet, self._client = identity, wallet, client
        self._event_store = event_store
        self.clock_behind_ms = 0  # how far the local clock lags the exchange's
        self.action_queue = ActionQueue(event_store, self._send_queued, self._record_placement)
        self._alerts = AllowanceAlerts(event_store)
        self.alert_on_low_allowance = self._alerts.check_account
        self._in_flight_count = 0
        self._cancelling: set[str] = set()

    def use_wallet(self, wallet: Wallet) -> None:
        self._wallet = wallet

    async def _send_action(
        self,
        action: TradingAction,
        tags: Tags,
        *,
        urgent: bool,
        life_ms: int = ACTION_LIFE_MS,
        is_resolved: Callable[[], bool] | None = None,
    ) -> ActionResult:
        """Sign and send `action`. With `is_resolved`, retransmit until it is true or answered."""
        event_store, identity, items = self._event_store, self._identity, count_items(action)
        now_ms = event_store.clock() + self.clock_behind_ms
        nonce = max(now_ms, event_store.state.account.last_nonce + 1)
        if nonce > now_ms + DAY_MS:  # from a wrong clock; the exchange would reject it
            nonce = now_ms
        expires_ms = now_ms + life_ms
        event_store.record_event(Signed(action, nonce, expires_ms, items), **tags)
        self._count_actions(items, tags)
        if self._in_flight_count:  # concurrent requests share one commit
            await asyncio.sleep(0)
        await event_store.commit_rows(urgent=urgent)
        if event_store.ledger.failure and not urgent:
            self._count_actions(-items, tags)
            return ActionResult(nonce, error=build_ledger_refusal(event_store.ledger.failure))
        body = self._wallet.sign(action, nonce, identity.source, identity.vault_address, expires_ms)
        self._in_flight_count += 1
        asyncio.get_running_loop().call_soon(self._check_allowance, tags)  # during the round trip
        try:
            if is_resolved is None:
                reply = await self._transmit(body, items, urgent)
            else:
                retransmit_seconds = (
                    life_ms - MAX_CONGESTION_MS
                ) / 1000  # so that no copy arrives expired
                reply = await transmit_until_answered(
                    lambda: self._transmit(body, items, urgent), is_resolved, retransmit_seconds
                )
        finally:
            self._in_flight_count -= 1
        if isinstance(reply, RequestRejectedError):
            self._count_actions(-items, tags)
            return ActionResult(nonce, error=Refusal(Code.EXCHANGE_ERROR, f"not sent: {reply}"))
        result = self._parse_reply(reply, action, nonce, tags)
        self.action_queue.record_outcome(result)
        if result.error:  # the reply may have corrected the allowance
            self._check_allowance(tags)
        return result

    def _check_allowance(self, tags: Tags) -> None:
        if self._event_store.tasks.is_closed:
            return
        self._alerts.check_account()
        if agent := tags.get("agent"):
            self._alerts.check_agent(agent)

    async def _transmit(self, body: bytes, items: int, urgent: bool) -> Any:
        """Return the reply, `RequestRejectedError` if `body` did not run, or None if unknown."""
        try:
            return msgspec.json.decode(await self._client.act(body, items=items, urgent=urgent))
        except RequestRejectedError as error:
            return error
        except ExchangeError, msgspec.DecodeError:
            return None

    def _count_actions(self, count: int, tags: Tags) -> None:
        event_store = self._event_store
        allowance.record_actions(
            event_store.state.runtime, tags.get("agent"), count, event_store.clock()
        )

    def _parse_reply(
        self, reply: Any, action: TradingAction, nonce: int, tags: Tags
    ) -> ActionResult:
        """Parse `reply`, and correct the estimated action allowance from it."""
        match reply:
            case {"status": "ok", "response": response}:
                return ActionResult(nonce, response)
            case {"status": "err", "response": str(text)}:
                items, throttled = count_items(action), _THROTTLED.search(text)
                if throttled:
                    self._count_actions(-items, tags)
                    overdraft = int(throttled[1]) - int(throttled[2]) if throttled[1] else items
                    health = self._event_store.state.runtime
                    limit = Decimal(items - max(1, overdraft))
                    estimate = limit if health.actions_left is None else health.actions_left
                    health.actions_left = min(estimate, limit)
                elif _EXPIRED in text:
                    self._count_actions((allowance.EXPIRY_PENALTY - 1) * items, tags)
                return ActionResult(
                    nonce, error=self._classify_error(text), is_throttled=bool(throttled)
                )
        return ActionResult(nonce, error=NO_REPLY_REFUSAL, is_nonce_spent=reply is NONCE_SPENT)

    def _classify_error(self, error: str) -> Failure:
        if not any(phrase in error for phrase in _WALLET_ERRORS):
            return ExchangeRejection(error)
        text = f"the exchange does not accept the gateway's API wallet, {self._wallet.address}"
        self._event_store.raise_alert("wallet_rejected", f"{text}: {error}")
        return Refusal(Code.EXCHANGE_ERROR, f"{text}; the owner must approve it again")

    async def forward_action(
        self, action: TradingAction, *, urgent: bool, **tags: Any
    ) -> ActionResult:
        life_ms = EXIT_LIFE_MS if isinstance(action, _CANCELS) else ACTION_LIFE_MS
        result = await self._send_action(action, tags, urgent=urgent, life_ms=life_ms)
        self._record_reply(result, [], tags)
        return result

    async def place_batch(self, batch: Batch, **tags: Any) -> Placement:
        """Return the action's result, and one result for each order of `batch`."""
        orders = batch.orders
        if orders[0].role is Role.ENTRY:
            return self._record_placement(orders, await self._send_entry(batch, tags), tags)
        decided_ms = self._event_store.clock()
        if not self.action_queue.is_exhausted(len(orders)):
            result = await self._send_exit_orders(batch, decided_ms, tags)
            if not result.is_throttled:
                return self._record_placement(orders, result, tags)
        return await self.action_queue.place_orders(orders, decided_ms, tags)

    async def _send_entry(self, batch: Batch, tags: Tags) -> ActionResult:
        expires_ms = self._event_store.clock() + ACTION_LIFE_MS
        timer = asyncio.get_running_loop().call_later(
            ENTRY_REPLY_TIMEOUT_SECONDS, self._report_unknown, batch.orders, expires_ms, tags
        )
        try:
            result = await self._send_action(batch.action, tags, urgent=False)
        finally:
            timer.cancel()
        if result.error and is_unknown(result.error):
            self._store_expiry(batch.orders, expires_ms)
        return result

    def _store_expiry(self, orders: list[Order], expires_ms: int) -> None:
        health, now_ms = self._event_store.state.runtime, self._event_store.clock()
        stored = health.action_expiry_ms.items()
        health.action_expiry_ms = {key: ms for key, ms in stored if ms > now_ms - EXIT_LIFE_MS}
        health.action_expiry_ms |= {order.cloid: expires_ms for order in orders}

    def _report_unknown(self, orders: list[Order], expires_ms: int, tags: Tags) -> None:
        if not self._event_store.tasks.is_closed:
            self._store_expiry(orders, expires_ms)
            reports = [Report(order.market, order.cloid, Status.UNKNOWN) for order in orders]
            self._event_store.record_event(Reported(reports), **tags)

    async def _send_exit_orders(self, batch: Batch, decided_ms: int, tags: Tags) -> ActionResult:
        """Send exit orders. They expire `EXIT_LIFE_MS` after `decided_ms`, even if queued."""

        def is_resolved() -> bool:
            account = self._event_store.state.account
            stored = [account.get_order(order.market, order.cloid) for order in batch.orders]
            return not any(order and order.status in UNACKNOWLEDGED_STATUSES for order in stored)

        sales = [order for order in batch.orders if is_spot_coin(order.market)]
        max_life_ms = (
            UNSYNCED_SALE_LIFE_MS if sales and not await self._sync_rows() else EXIT_LIFE_MS
        )
        now_ms = self._event_store.clock()
        life_ms = min(
            max_life_ms,
            EXIT_LIFE_MS - max(0, now_ms - decided_ms),
            *(SALE_LIFE_MS - max(0, now_ms - sale.changed_ms) for sale in sales),
        )
        result = await self._send_action(
            batch.action, tags, urgent=True, life_ms=life_ms, is_resolved=is_resolved
        )
        if result.is_throttled:  # its orders stay unanswered, and are signed again
            self._record_reply(result, [], tags)
        elif result.is_nonce_spent:
            self._store_expiry(batch.orders, self._event_store.clock() + MAX_CONGESTION_MS)
        return result

    async def _sync_rows(self) -> bool:
        """Return True if the rows so far became durable within `SALE_SYNC_TIMEOUT_SECONDS`."""
        if self._event_store.ledger.failure:
            return False
        syncing = self._event_store.schedule_sync()
        await asyncio.wait([syncing], timeout=SALE_SYNC_TIMEOUT_SECONDS)
        return syncing.done() and not self._event_store.ledger.failure

    async def _send_queued(self, orders: list[Order], decided_ms: int, tags: Tags) -> ActionResult:
        return await self._send_exit_orders(
            build_batch(self._event_store.state, orders), decided_ms, tags
        )

    def _record_placement(self, orders: list[Order], result: ActionResult, tags: Tags) -> Placement:
        parsed = result.parse_statuses()[: len(orders)]
        if result.error:
            parsed = [result.error] * len(orders)
        elif len(parsed) == 1 and isinstance(parsed[0], ExchangeRejection):
            parsed *= len(orders)  # an invalid payload rejects the batch with a single error
        parsed += [None] * (len(orders) - len(parsed))
        items: list[ItemResult] = [
            NO_REPLY_REFUSAL if item is None or isinstance(item, CancelledResult) else item
            for item in parsed
        ]
        self._record_reply(result, list(map(_build_report, orders, items, strict=True)), tags)
        return result, items

    async def cancel_orders(self, orders: list[Order], **tags: Any) -> None:
        """Cancel `orders`. Some may be skipped to save actions; the stop monitor retries them."""
        state = self._event_store.state
        if self.action_queue.is_active:  # a cancel may restart the interval that a close waits for
            orders = [order for order in orders if order.role is Role.ENTRY]
        if not allowance.can_replace_orders(state):
            orders = [order for order in orders if order.cloid not in self._cancelling]
        if not orders:
            return
        cloids = {order.cloid for order in orders}
        refs = [CloidRef(state.markets.get_asset(order.market), order.cloid) for order in orders]
        self._cancelling |= cloids
        try:
            result = await self._send_action(
                CancelByCloid(refs), tags, urgent=True, life_ms=EXIT_LIFE_MS
            )
        finally:
            self._cancelling -= cloids
        reports = []
        for order, item in zip(orders, result.parse_statuses(), strict=False):
            # An entry's final fill is always read afterwards, and so is that of a missing order.
            if isinstance(item, CancelledResult):
                final_size = order.booked if order.is_reduce_only else None
                reports.append(Report(order.market, order.cloid, Status.ENDED, None, final_size))
            elif (
                isinstance(item, ExchangeRejection)
                and "already canceled, or filled" in item.message
            ):
                reports.append(Report(order.market, order.cloid, Status.ENDED))
        self._record_reply(result, reports, tags)

    def _record_reply(
        self, result: ActionResult, reports: list[Report], tags: dict[str, Any]
    ) -> None:
        reply = str(result.error) if result.error else result.response
        event = Reported(reports, reply, result.nonce or None)
        self._event_store.record_event(event, **tags)


def _build_report(order: Order, item: ItemResult) -> Report:
    market, cloid = order.market, order.cloid
    # Only an immediate order is certain to have ended; any other may rest with its remainder.
    if isinstance(item, FilledResult) and (order.is_immediate or item.size >= order.size):
        return Report(market, cloid, Status.ENDED, item.oid, item.size)
    if isinstance(item, _ACCEPTED_RESULTS):
        return Report(market, cloid, Status.OPEN, item.oid)
    if is_unknown(item):
        return Report(market, cloid, Status.UNKNOWN)
    if isinstance(item, Failure):
        return Report(market, cloid, Status.ENDED, None, ZERO, str(item))
    return Report(market, cloid, Status.OPEN)
