"""Runs a bot's `twapOrder` entry on the gateway's own TWAP, so that every slice has a stop."""

from decimal import Decimal

from gateway.execution import position_sizing
from gateway.execution.account_services import AccountServices
from gateway.execution.entry_executor import ExecutionParameters
from gateway.execution.order_client import OrderClient
from gateway.execution.position_sizing import EntryIntent
from gateway.model.changes import Changes
from gateway.model.events import Decided
from gateway.model.held_order import FIRST_HELD_OID
from gateway.model.rejection import Code, RejectedError, build_rejection
from gateway.model.request import Request
from gateway.model.risk_math import shift_price
from gateway.oms.engine import OrderEngine
from gateway.oms.results import OrderResult
from gateway.protocol import actions
from gateway.risk.amendments import CANCEL_MISSING
from gateway.risk.exit_orders import round_stop_px

# The exchange's own schedule and limits.
SLICES_PER_MINUTE = 2
MIN_MINUTES, MAX_MINUTES = 5, 7 * 24 * 60
MAX_SLICES = 100  # each slice has a stop order of its own


def is_gateway_twap(engine: OrderEngine, request: Request) -> bool:
    """Return True if `request` starts or cancels a TWAP that the gateway runs."""
    if isinstance(request.action, actions.TwapCancel):
        return request.action.twap_id > FIRST_HELD_OID
    if (
        not isinstance(request.action, actions.TwapOrder)
        or request.caller.policy.stops.mode != "manage"
    ):
        return False
    refusal = engine.preview_decision(request).refusal
    return refusal is not None and refusal.code is Code.STOP_REQUIRED


async def execute_twap_request(services: AccountServices, request: Request) -> OrderResult:
    """Execute a `request` that passes `is_gateway_twap`, and record it under its key."""
    engine, caller, action = services.engine, request.caller, request.action
    market = engine.state.markets.by_asset.get(actions.get_primary_asset(action))
    event = Decided(request.channel, action, caller.policy_version, Changes())
    tags = {"agent": caller.name, "market": market and market.name, "key": request.key}
    result = OrderResult(ledger_id=engine.record_event(event, verdict="accepted", **tags))
    client = OrderClient(engine, caller.name, services.get_caller, request.channel)
    if request.cutoff_count is not None:
        client.cutoff_count = request.cutoff_count
    try:
        if isinstance(action, actions.TwapOrder):
            await engine.sync_ledger(result.ledger_id)
            twap_id = FIRST_HELD_OID + result.ledger_id
            await _start_twap(services, client, action.twap, twap_id)
            status = {"running": {"twapId": twap_id}}
            result.response = {"type": "twapOrder", "data": {"status": status}}
        elif isinstance(action, actions.TwapCancel):
            await _cancel_twap(services, caller.name, action.twap_id)
            result.response = {"type": "twapCancel", "data": {"status": "success"}}
    except RejectedError as rejection:
        result.refuse_item(0, rejection.refusal)
    return result


def _get_entry_id(twap_id: int) -> str:
    return f"E{twap_id - FIRST_HELD_OID}"


async def _start_twap(
    services: AccountServices, client: OrderClient, twap: actions.Twap, twap_id: int
) -> None:
    if not MIN_MINUTES <= twap.minutes <= MAX_MINUTES:
        detail = f"a TWAP lasts {MIN_MINUTES} to {MAX_MINUTES} minutes, not {twap.minutes}"
        raise build_rejection(Code.BAD_REQUEST, detail)
    market, side = client.engine.state.markets.by_asset[twap.asset], 1 if twap.is_buy else -1
    size, mark = (
        market.round_size(Decimal(twap.size)),
        position_sizing.get_last_quote(client, market).mark,
    )
    stop_px = shift_price(mark, -side, client.caller.policy.stops.attach_distance_pct)
    stop_px = round_stop_px(market, side, stop_px)
    min_size = position_sizing.get_min_entry_size(client, market, min(mark, stop_px))
    slices = min(SLICES_PER_MINUTE * twap.minutes, MAX_SLICES, int(size / min_size))
    if slices < 2:
        detail = (
            f"a TWAP needs two slices worth $10 each: size {actions.format_number(2 * min_size)}"
        )
        raise build_rejection(Code.ORDER_TOO_SMALL, detail)
    intent = EntryIntent(market, side, stop_px, None, size=size, can_chase=True)
    parameters = ExecutionParameters(False, slices, 60 * twap.minutes / slices)
    await services.entries.open_entry(_get_entry_id(twap_id), client, intent, parameters, {})
    await services.key_values.try_to_save()


async def _cancel_twap(services: AccountServices, agent: str, twap_id: int) -> None:
    running = services.entries.list_executors(agent)
    executors = [executor for executor in running if executor.id == _get_entry_id(twap_id)]
    if not executors:
        raise RejectedError(CANCEL_MISSING)
    await services.entries.stop_entries(executors, "it was cancelled")
