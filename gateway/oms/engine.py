"""The order engine: checks a request, records the decision, and executes it."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import filterfalse
from typing import Any

from msgspec.structs import replace

from gateway.common.clock import Clock
from gateway.common.tasks import TaskSet
from gateway.exchange.errors import ExchangeError
from gateway.exchange.interface import ExchangeClient
from gateway.model.account import State
from gateway.model.account_identity import AccountIdentity
from gateway.model.changes import Changes
from gateway.model.client_order_id import OWN_CLOID_PREFIX
from gateway.model.events import Decided, Maintained
from gateway.model.holding import list_pending_spot_orders
from gateway.model.instrument import Markets, get_dex_name
from gateway.model.policy import Policy
from gateway.model.rejection import Code, Refusal
from gateway.model.request import Caller, Request
from gateway.oms import deferred_orders
from gateway.oms.approvals import Approvals, generate_ticket
from gateway.oms.cached_reads import CachedReads
from gateway.oms.event_store import EventStore
from gateway.oms.idempotency import IdempotencyCache, StoredResponse, Work
from gateway.oms.order_sender import OrderSender
from gateway.oms.plan_executor import PlanExecutor
from gateway.oms.reconciliation.reconciler import Reconciler
from gateway.oms.rejection_throttle import RejectionThrottle, build_throttle_refusal
from gateway.oms.results import OrderResult
from gateway.oms.spot_monitor import SpotMonitor, list_spot_wires, load_spot_markets
from gateway.oms.stop_monitor import StopMonitor
from gateway.oms.tags import get_trace_tags
from gateway.oms.watchdog import Watchdog
from gateway.oms.window_monitor import WindowMonitor
from gateway.portfolio.exit_books import update_exit_books
from gateway.portfolio.limits import get_decay_window_ms, get_drawdown_pct
from gateway.protocol import actions
from gateway.protocol.signing import Wallet
from gateway.risk.checks.account import build_ledger_refusal
from gateway.risk.checks.size_limits import SIZE_REFUSAL_CODES
from gateway.risk.decision import Decision
from gateway.risk.engine import decide_as_exits, decide_request, find_refused_market, refuse_all
from gateway.risk.entry_status import EntryStatus, get_entry_status
from gateway.store.ledger.interface import Ledger

SETTLE_TIMEOUT_MS = 2000
START_TIMEOUT_SECONDS = 5
LISTING_POLL_SECONDS = 0.05
EXIT_SYNC_SECONDS = 2
MIN_REBOOT_MS = 1000
_MARK_REFUSAL_CODES = (
    Code.REWARD_TO_RISK,
    Code.STOP_WRONG_SIDE,
    Code.STOP_TOO_CLOSE,
    Code.STOP_PAST_LIQUIDATION,
    Code.ENTRY_DEVIATION,
    Code.ORDER_TOO_SMALL,
)
_REVOKED = Refusal(Code.UNKNOWN_CLIENT, "this agent is no longer active")


class OrderEngine:
    """The single writer of one account's orders and state.

    Only `gateway.oms` may use `event_store`, `sender`, `reconciler`, `repeats` and `stop_monitor`.
    """

    def __init__(
        self,
        identity: AccountIdentity,
        wallet: Wallet,
        client: ExchangeClient,
        markets: Markets,
        ledger: Ledger,
        policy: Policy,
        policy_version: str,
        clock: Clock,
    ) -> None:
        self.identity, self.clock, self._client = identity, clock, client
        self.policy, self.policy_version = policy, policy_version
        self.state = State(markets, vault=identity.vault_address)
        self.tasks = TaskSet()
        self.event_store = event_store = EventStore(
            identity.name, self.state, ledger, clock, self.tasks
        )
        self.ledger, self.log = ledger, event_store.log
        self.record_event, self.sync_ledger = event_store.record_event, event_store.sync_ledger
        self.append_audit_record, self.raise_alert = (
            event_store.append_audit_record,
            event_store.raise_alert,
        )
        self.add_listener, self.remove_listener = (
            event_store.add_listener,
            event_store.remove_listener,
        )
        self.remove_listeners = event_store.listeners.clear
        self.save_snapshot = event_store.save_snapshot
        self.wait_until = event_store.condition.wait_until
        self.notify_waiters = event_store.condition.notify_waiters
        self.sender = sender = OrderSender(identity, wallet, client, event_store)
        self.use_wallet = sender.use_wallet
        self.reconciler = Reconciler(
            event_store, sender, client, identity.address, lambda: self.policy
        )
        self.stop_monitor = StopMonitor(event_store, sender, self.reconciler.transactions)
        self.idempotency, self.approvals = IdempotencyCache(event_store), Approvals(event_store)
        self._spot_monitor = SpotMonitor(
            event_store, sender, self.reconciler.spot_balances, lambda: self.policy
        )
        self.stream = self.reconciler.stream
        self.cached_reads = CachedReads(event_store, self.stream, self.reconciler.pushes)
        self._executor = PlanExecutor(event_store, sender)
        self._rejection_throttle = RejectionThrottle()
        self._window_monitor = WindowMonitor(event_store, self._get_policies)
        self.cancel_entries_in_closed_windows = self._window_monitor.cancel_entries
        # An agent's policy may change, or the agent be revoked, while its request waits.
        self.get_current_caller: Callable[[Caller], Caller | None] = lambda caller: caller
        # The state lists an agent only after its first entry, whose ledger row may be lost.
        self.list_agent_names: Callable[[], Iterable[str]] = lambda: ()
        self.reconciler.orphans.list_agent_names = lambda: self.list_agent_names()
        self.reconciler.transactions.spot_fills.list_agent_names = lambda: self.list_agent_names()

    @property
    def is_ready(self) -> bool:
        return self.state.runtime.unreconciled_reason is None

    async def start(self) -> None:
        self.state.runtime.started_ms = self.clock()
        self.event_store.restore_state()
        self._restore_listings()
        self._extend_loss_memory()
        self.reconciler.tracker.mark_sent_orders_unknown()
        self.reconciler.start()
        self.tasks.spawn(
            Watchdog(self.event_store, lambda: self.reconciler.can_accept_exchange).run()
        )
        await self.wait_until(lambda: self.stream.up, START_TIMEOUT_SECONDS)
        with suppress(ExchangeError):  # the reconciler retries; exits work meanwhile
            await self.reconciler.read_account()
        await self._wait_for_listings()
        self.stop_monitor.start()
        await self._spot_monitor.start()
        self.tasks.spawn(self._window_monitor.run())

    def _restore_listings(self) -> None:
        """List the held markets as they were recorded, until the feed has read them."""
        markets, account = self.state.markets, self.state.account
        held = {position.market for position in account.own_positions.values()}
        held.update(entry.market for entry in account.trigger_entries.values())
        unlisted = held - markets.by_name.keys()
        markets.priority_dexes.update(map(get_dex_name, unlisted))
        markets.exit_dexes.update(map(get_dex_name, unlisted - account.listings.keys()))
        markets.update(account.listings[name] for name in unlisted & account.listings.keys())
        for name, position in account.spot_positions.items():
            if name not in markets.spot_by_name and position.listing and position.listing.market:
                markets.update_spot([position.listing.market])

    async def _wait_for_listings(self) -> None:
        """Wait until the held markets are listed: an adopted position has no recorded listing."""
        markets, positions = self.state.markets, self.state.account.own_positions
        for _ in range(round(START_TIMEOUT_SECONDS / LISTING_POLL_SECONDS)):
            if all(position.market in markets.by_name for position in positions.values()):
                return
            await asyncio.sleep(LISTING_POLL_SECONDS)

    async def stop(self) -> None:
        await self.tasks.close()
        self.event_store.save_snapshot()
        if await self.event_store.commit_rows():
            await self.event_store.sync_ledger(self.ledger.last_seq)

    def set_policy(self, policy: Policy, version: str, by: str) -> None:
        self.policy, self.policy_version = policy, version
        self._extend_loss_memory()
        self.append_audit_record("policy", {"version": version, "by": by})

    def _extend_loss_memory(self) -> None:
        window_ms = get_decay_window_ms(self.policy)
        if window_ms > self.state.account.loss_memory_ms:
            reason = "losses are retained for the policy's longer decay window"
            self.record_event(Maintained([reason], Changes(loss_memory_ms=window_ms)))

    def on_quotes(self) -> None:
        """Watch the held markets, and request a REST read if the quotes indicate a lockout."""
        account = self.state.account
        markets = [position.market for position in account.own_positions.values()]
        self.state.markets.watchlist.watch((*markets, *account.positions))
        update_exit_books(self.state)
        drawdown = get_drawdown_pct(account.peak_usd, self.state.get_equity_usd())
        is_suspected = drawdown >= self.policy.max_drawdown_pct and not account.locked
        self.reconciler.suspect_lockout(is_suspected=is_suspected)
        self._spot_monitor.schedule_check()

    async def reconcile_account(self, *, read_orders: bool = True) -> None:
        """Read the exchange now, and wait until the stop monitor has acted on the result."""
        await (self.reconciler.read_all() if read_orders else self.reconciler.read_account())
        self.stop_monitor.check_all_markets()
        positions = self.state.account.own_positions
        await self.wait_until(
            lambda: not any(position.pending_cloids for position in positions.values()), 2
        )
        if spot_positions := self.state.account.spot_positions:
            await self.wait_until(lambda: not list_pending_spot_orders(spot_positions), 2)

    async def refresh_account(self) -> None:
        """Read the account from the exchange and schedule a stop check, without awaiting it."""
        await self.reconciler.read_account()
        self.stop_monitor.check_all_markets()

    def preview_decision(self, request: Request) -> Decision:
        """Return the decision for the current state, without reserving, recording or signing."""
        self._refresh_runtime_status()
        return decide_request(self.policy, self.state, request, self.clock())

    def get_entry_status(self, caller: Caller | None = None) -> EntryStatus:
        """Return whether `caller`, or by default a new agent with no policy, can enter now."""
        self._refresh_runtime_status()
        caller = caller or Caller("", self.policy, self.policy_version)
        return get_entry_status(self.policy, self.state, caller, self.clock())

    def _refresh_runtime_status(self) -> None:
        runtime = self.state.runtime
        runtime.ledger_failure = self.ledger.failure
        runtime.has_spare_weight = self._client.has_spare_weight()

    def _get_policies(self, agent: str) -> tuple[Policy, Policy]:
        caller = self.get_current_caller(Caller(agent, self.policy, self.policy_version))
        return self.policy, caller.policy if caller else self.policy

    async def submit(self, request: Request) -> OrderResult:
        """Execute `request`, which has no `key`. Cancelling the caller does not interrupt it."""
        if request.key is not None:
            raise ValueError("a request with a key must go through submit_once")
        request = self._set_cutoff_count(request)
        return await self._throttle_rejections(request) or await self.tasks.run_shielded(
            self._execute_request(request)
        )

    async def submit_once(
        self, request: Request, render_reply: Callable[[actions.Action, OrderResult], Any]
    ) -> StoredResponse:
        """Execute `request` unless its `key` was seen, and store the rendered reply for retries.

        It runs in the caller's task, so that the reply is sent before later events are applied.
        That task must not be cancelled, except by `tasks.close`.
        """
        request = self._set_cutoff_count(request)

        def build_response(result: OrderResult) -> StoredResponse:
            reply = render_reply(request.action, result)
            return StoredResponse(reply, result.ledger_id, result.refusal, result.trades)

        async def execute_and_render() -> StoredResponse:
            return build_response(await self._execute_request(request))

        task = self.tasks.add_current_task()
        try:
            if throttled := await self._throttle_rejections(request):
                return build_response(throttled)
            if request.key is None:
                return await execute_and_render()
            return await self.idempotency.run_once(
                request.key,
                request.caller.name,
                execute_and_render,
                **get_trace_tags(request.trace),
            )
        finally:
            self.tasks.remove_task(task)

    async def run_once(
        self, key: str, agent: str, work: Work, fingerprint: str | None = None, **tags: str | None
    ) -> StoredResponse:
        """Run `work` in its own task unless `key` was seen. See `IdempotencyCache.run_once`."""
        return await self.tasks.run_shielded(
            self.idempotency.run_once(key, agent, work, fingerprint, **tags)
        )

    def _set_cutoff_count(self, request: Request) -> Request:
        if request.cutoff_count is not None:
            return request
        return replace(request, cutoff_count=len(self.state.runtime.entry_cutoffs))

    async def has_seen_key(self, key: str | None) -> bool:
        return await self.idempotency.has_seen_key(key)

    async def _throttle_rejections(self, request: Request) -> OrderResult | None:
        """Return an unrecorded refusal if the caller is over the limit and nothing would run."""
        if not self._rejection_throttle.is_over_limit(request.caller.name, self.clock()):
            return None
        refusal = build_throttle_refusal(self.preview_decision(request))
        if refusal is None or await self.has_seen_key(request.key):
            return None
        self.raise_alert("flood", f"{request.caller.name!r} sends requests that are all refused")
        return OrderResult(dict(refuse_all(request.action, refusal).refused), refusal=refusal)

    async def _execute_request(self, request: Request) -> OrderResult:
        """Decide, record, sign and send. Return once the decision row is durable."""
        request, decision = await self._decide_request(request)
        refusal = None if decision.placed else decision.refusal
        if refusal and (exits := decide_as_exits(self.policy, self.state, request, self.clock())):
            decision = deferred_orders.refuse_deferred_orders(exits, refusal)
        # No await may come between the decision and its event, which reserves its risk.
        tags = self._build_tags(request)
        seq = self._record_decision(request, decision, tags)
        result = OrderResult(ledger_id=seq, trades=[trade.id for trade in decision.changes.trades])
        syncing = self.event_store.schedule_sync()  # overlaps the exchange round trip
        if result.trades and not _is_recoverable(request, decision, self.clock()):
            await asyncio.wait([syncing])
        await self._executor.execute_decision(decision, result, tags)
        if decision.deferred and (
            remaining := deferred_orders.build_remaining_request(request, decision, result)
        ):
            deferred_orders.merge_results(
                decision, result, remaining.items, await self._execute_request(remaining.request)
            )
        if not syncing.done():
            has_entries = result.trades or decision.held_oids
            await asyncio.wait([syncing], timeout=None if has_entries else EXIT_SYNC_SECONDS)
        return result

    async def _decide_request(self, request: Request) -> tuple[Request, Decision]:
        """Decide, and decide again after each wait that can change the result.

        Refusing the whole request cannot affect an exit or a stop: a decision that places one
        defers the request's entries to a second decision.
        """
        deadline_ms, has_read_orders = self.clock() + SETTLE_TIMEOUT_MS, False
        has_loaded_markets = False
        while True:
            caller = self.get_current_caller(request.caller)
            if caller and caller is not request.caller:
                request = replace(request, caller=caller)
            decision, refusal = self.preview_decision(request), None
            if caller is None and decision.changes.trades:  # a revoked agent's exits still pass
                return request, refuse_all(request.action, _REVOKED)
            code = decision.refusal and decision.refusal.code
            approval = request.caller.policy.approval
            if code is Code.MARKET_BUSY and decision.can_wait and self.clock() < deadline_ms:
                await self.event_store.condition.wait_for_notification(
                    (deadline_ms - self.clock()) / 1000
                )
            elif (
                code is Code.MARKET_BUSY
                and decision.can_wait
                and await self.reconciler.spot_sales.wait_for_recovery(
                    list_spot_wires(request.action)
                )
            ):
                deadline_ms = self.clock() + SETTLE_TIMEOUT_MS
            elif (
                code in (Code.UNKNOWN_MARKET, Code.STALE_PRICE)
                and decision.can_wait
                and not has_loaded_markets
            ):
                has_loaded_markets = True
                await load_spot_markets(self.state.markets, list_spot_wires(request.action))
            elif code is Code.UNKNOWN_ORDER and not has_read_orders and self._lacks_oids(request):
                has_read_orders = True
                with suppress(ExchangeError):
                    await self.reconciler.read_orders()
            elif decision.changes.trades and approval.mode == "copilot" and not request.approved:
                request = replace(request, ticket=generate_ticket())
                trades, timeout_seconds = decision.changes.trades, approval.bot_wait_seconds
                refusal = await self.approvals.request_approval(
                    request, trades, timeout_seconds, request.ticket
                )
                request = replace(request, approved=refusal is None)
                deadline_ms = self.clock() + SETTLE_TIMEOUT_MS
            elif market := self._find_market_without_live_quote(request, decision):
                if not await self.state.markets.watchlist.wait_for_live_quote(market):
                    if code in _MARK_REFUSAL_CODES and not decision.changes.trades:
                        return request, decision
                    detail = f"the live price of {market} is not arriving"
                    refusal = Refusal(Code.STALE_PRICE, detail)
            elif decision.leverage_first:
                refusal = await self._set_leverage(request, decision, deadline_ms)
            else:
                return request, decision
            if refusal:
                return request, refuse_all(request.action, refusal)

    def _find_market_without_live_quote(self, request: Request, decision: Decision) -> str | None:
        """Return a market whose mark may be 5 s old, and its order book unknown, if any."""
        markets = self.state.markets
        names = [trade.market for trade in decision.changes.trades]
        refused_market = find_refused_market(self.state, request.action, decision)
        if refused_market and decision.refusal and decision.can_wait:
            is_flat = refused_market not in self.state.account.positions  # so it is not an exit
            code = decision.refusal.code
            if code in SIZE_REFUSAL_CODES or (code in _MARK_REFUSAL_CODES and is_flat):
                names.append(refused_market)
        return next(filterfalse(markets.watchlist.has_live_quote, names), None)

    def _lacks_oids(self, request: Request) -> bool:
        """Return True if a child order has no oid yet: the caller may have read it elsewhere."""
        return any(
            order.parent and order.oid is None
            for position in self.state.account.own_positions.values()
            if position.agent == request.caller.name
            for order in position.orders.values()
        )

    async def _set_leverage(
        self, request: Request, decision: Decision, deadline_ms: int
    ) -> Refusal | None:
        market, action = next(iter(decision.leverage_first.items()))
        if self.clock() > deadline_ms + 5 * SETTLE_TIMEOUT_MS:
            return Refusal(Code.MARKET_BUSY, f"the leverage of {market} keeps changing")
        self.state.runtime.leverage_changing.add(market)
        tags = {"agent": request.caller.name, "market": market}
        if error := await self._executor.set_own_leverage(action, **tags):
            if failure := self.ledger.failure:
                return build_ledger_refusal(failure)
            return Refusal(Code.EXCHANGE_ERROR, f"the margin mode could not be set: {error}")
        return None

    def _build_tags(self, request: Request) -> dict[str, Any]:
        asset, markets = actions.get_primary_asset(request.action), self.state.markets
        market = markets.by_asset.get(asset) or markets.spot_by_asset.get(asset)
        tags = {"agent": request.caller.name, "market": market and market.name}
        return tags | get_trace_tags(request.trace) if request.trace else tags

    def _add_listings(self, changes: Changes) -> None:
        for entries in (changes.trades, changes.held):
            for entry in entries:
                listing = self.state.markets.by_name.get(entry.market)
                is_new = listing != self.state.account.listings.get(entry.market)
                if listing and is_new and listing not in changes.listings:
                    changes.listings += (listing,)

    def _record_decision(self, request: Request, decision: Decision, tags: dict[str, Any]) -> int:
        action, version = request.action, request.caller.policy_version
        recorded_action = (
            {"type": actions.get_action_type(action)} if isinstance(action, dict) else action
        )
        refusals: dict[int, Refusal] = {}
        for index, refusal in decision.refused.items():
            if (
                decision.refused.get(index - 1) is not refusal
            ):  # consecutive items share one refusal
                refusals[index] = refusal
        self._add_listings(decision.changes)
        event = Decided(
            request.channel, recorded_action, version, decision.changes, refusals, decision.repairs
        )
        event.trace, event.ticket = request.trace, request.ticket
        if decision.forward and isinstance(action, actions.UpdateLeverage):
            self.state.runtime.leverage_changing.add(tags["market"])
        if decision.refusal:
            self._rejection_throttle.count_refusal(request.caller.name, self.clock())
            tags = tags | {
                "market": find_refused_market(self.state, action, decision) or tags["market"]
            }
        verdict = decision.refusal.code.value if decision.refusal else "accepted"
        return self.event_store.record_event(event, verdict=verdict, key=request.key, **tags)


def _is_recoverable(request: Request, decision: Decision, now_ms: int) -> bool:
    """Return True if the orders may be sent before the decision row is durable.

    After a power loss they would be recognised by their cloids, and a retry refused by its nonce.
    Only the main dex is always searched for them.
    """
    is_dated = request.signed_ms is not None and request.signed_ms <= now_ms + MIN_REBOOT_MS
    for order in decision.changes.orders:
        if get_dex_name(order.market) or not order.cloid.startswith(OWN_CLOID_PREFIX):
            return False
    return is_dated
