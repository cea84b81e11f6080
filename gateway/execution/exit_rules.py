"""Pure rules for automatic exits and for each trade's three alerts."""

from decimal import Decimal
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from gateway.common.clock import MINUTE_MS
from gateway.common.decimals import ZERO
from gateway.model.policy import Exits
from gateway.model.risk_math import select_better_price, shift_price
from gateway.model.trade import Trade
from gateway.policy.merge import merge_policies
from gateway.portfolio.position_updater import get_trade_pnl_usd

# A move costs two of the account's exchange actions, so the stop follows in steps. Between them
# the gateway itself closes at the exact level.
TRAIL_STEP_SHARE = Decimal("0.1")
MIN_STEP_PCT = Decimal("0.05")
EARLY_WARNING_SHARE = Decimal("0.5")  # of the way to the stop
STOP_CHECK_SHARE = Decimal("0.9")
DEFAULT_TARGET_R = 2

Settings = tuple[tuple[str, Decimal], ...]
TradeAlert = Literal["early_warning", "target_reached", "stop_check"]


class TradeExitState(Struct, omit_defaults=True):
    """A trade's exit settings, price extremes and alert levels. The field names are stored."""

    trade: str
    agent: str
    market: str
    opened_ms: int
    entry: str | None = None  # The entry id that open_trade returned.
    own_exits: dict[str, Decimal] = {}
    policy_exits: dict[str, Decimal] = {}  # Last in force; used after a revocation.
    best_px: Decimal | None = None  # None until the first fill.
    peak_ms: int = 0
    peak_usd: Decimal = ZERO
    worst_usd: Decimal = ZERO
    drawdown_usd: Decimal = ZERO
    target_px: Decimal | None = None  # The last target on the exchange.
    armed_stop_px: Decimal | None = None
    armed_target_px: Decimal | None = None
    alerts: dict[TradeAlert, Decimal] = {}


class DueExit(Struct, frozen=True):
    reason: str
    stop_px: Decimal | None = None  # None means close the trade.


def get_enabled_settings(exits: Exits) -> dict[str, Decimal]:
    """Return the keys of `exits` that enable a rule."""
    settings = {name: value for name, value in exits if value is not None}
    if exits.pull_back_pct is None and "pull_back_from_r" not in exits.model_fields_set:
        del settings["pull_back_from_r"]
    return settings


def get_explicit_settings(exits: Exits | None) -> dict[str, Decimal]:
    """Return only the keys that the caller gave, so that a default cannot tighten the policy."""
    return exits.model_dump(include=set(Exits.model_fields), exclude_unset=True) if exits else {}


def get_effective_exits(exit_state: TradeExitState) -> Exits:
    """Return the tighter of the policy's and the trade's settings, key by key."""
    return _merge_settings(
        tuple(exit_state.policy_exits.items()), tuple(exit_state.own_exits.items())
    )


@lru_cache(maxsize=1024)  # Called for each trade at each price.
def _merge_settings(policy: Settings, own: Settings) -> Exits:
    policy_settings = Exits.model_construct(None, **dict(policy))
    if policy_settings.pull_back_pct is None:  # Without the rule, its threshold must not apply.
        policy_settings = policy_settings.model_copy(update={"pull_back_from_r": None})
    exits = merge_policies(policy_settings, Exits.model_construct(None, **dict(own)), "exits.")
    if exits.pull_back_from_r is None:
        return exits.model_copy(update={"pull_back_from_r": Exits().pull_back_from_r})
    return exits


def observe_price(exit_state: TradeExitState, trade: Trade, mark: Decimal, now_ms: int) -> bool:
    """Update the extremes in `exit_state` from `mark`. Return True if any changed."""
    before = exit_state.best_px, exit_state.peak_usd, exit_state.worst_usd, exit_state.drawdown_usd
    observe_best_px(exit_state, trade, mark, now_ms)
    observe_pnl(exit_state, get_trade_pnl_usd(trade, mark))
    return before != (
        exit_state.best_px,
        exit_state.peak_usd,
        exit_state.worst_usd,
        exit_state.drawdown_usd,
    )


def observe_best_px(exit_state: TradeExitState, trade: Trade, mark: Decimal, now_ms: int) -> None:
    """Update only the extremes that `find_due_exit` reads."""
    if exit_state.best_px is None:
        exit_state.best_px, exit_state.peak_ms = trade.entry_px, trade.filled_ms or now_ms
    if trade.side * (mark - exit_state.best_px) > 0:
        exit_state.best_px, exit_state.peak_ms = mark, now_ms


def observe_pnl(exit_state: TradeExitState, pnl_usd: Decimal) -> None:
    pnl_usd = round(pnl_usd, 2)
    exit_state.peak_usd, exit_state.worst_usd = (
        max(exit_state.peak_usd, pnl_usd),
        min(exit_state.worst_usd, pnl_usd),
    )
    exit_state.drawdown_usd = max(exit_state.drawdown_usd, exit_state.peak_usd - pnl_usd)


def get_loosest_stop_px(trade: Trade) -> Decimal:
    return (min if trade.side > 0 else max)([lot.stop_px for lot in trade.lots])


def find_due_exit(
    exits: Exits, exit_state: TradeExitState, trade: Trade, mark: Decimal | None, now_ms: int
) -> DueExit | None:
    """Return the exit that is due. `mark` is None if stale, and only `max_age` then applies."""
    if _has_elapsed(exits.max_age_minutes, now_ms - (trade.filled_ms or trade.opened_ms)):
        return DueExit("max_age")
    if mark is None or exit_state.best_px is None:
        return None
    if _has_elapsed(exits.stale_peak_minutes, now_ms - exit_state.peak_ms):
        return DueExit("stale_peak")
    side, entry_px = trade.side, trade.entry_px
    one_r, peak = abs(entry_px - trade.first_stop_px), side * (exit_state.best_px - entry_px)
    if exits.pull_back_pct and peak > 0 and peak >= exits.pull_back_from_r * one_r:
        current_profit = side * (mark - entry_px)
        if current_profit <= peak * (1 - exits.pull_back_pct / 100):
            return DueExit("pull_back")
    levels: list[tuple[Decimal, Decimal, str]] = []  # Level, minimum step and rule name.
    if exits.trailing_pct:
        step_pct = max(exits.trailing_pct * TRAIL_STEP_SHARE, MIN_STEP_PCT)
        level = shift_price(exit_state.best_px, -side, exits.trailing_pct)
        levels.append((level, exit_state.best_px * step_pct / 100, "trailing"))
    if exits.break_even_at_r and peak > 0 and peak >= exits.break_even_at_r * one_r:
        levels.append((entry_px, ZERO, "break_even"))
    stop_px = get_loosest_stop_px(trade)
    for level, step, reason in sorted(levels, key=lambda candidate: -side * candidate[0]):
        if side * (mark - level) <= 0 < side * (mark - stop_px):
            return DueExit(reason)
        if side * (level - stop_px) > step and side * (mark - level) > 0:
            return DueExit(reason, level)
    return None


def _has_elapsed(minutes: Decimal | None, elapsed_ms: int) -> bool:
    return minutes is not None and elapsed_ms >= minutes * MINUTE_MS


def arm_alerts(
    exit_state: TradeExitState, trade: Trade, target_px: Decimal | None, mark: Decimal
) -> bool:
    """Set the alert levels, and reset them if the stop or target moved. Return True on change."""
    stop_px, before = get_loosest_stop_px(trade), dict(exit_state.alerts)
    if stop_px != exit_state.armed_stop_px:
        from_px = (
            mark
            if exit_state.armed_stop_px
            else select_better_price(-trade.side, trade.entry_px, mark)
        )
        exit_state.alerts["early_warning"] = from_px + (stop_px - from_px) * EARLY_WARNING_SHARE
        exit_state.alerts["stop_check"] = from_px + (stop_px - from_px) * STOP_CHECK_SHARE
        exit_state.armed_stop_px = stop_px
    default_px = trade.entry_px + DEFAULT_TARGET_R * (trade.entry_px - trade.first_stop_px)
    target_px = target_px or exit_state.armed_target_px or default_px
    if target_px != exit_state.armed_target_px:
        exit_state.alerts["target_reached"] = exit_state.armed_target_px = target_px
    return exit_state.alerts != before


def find_crossed_alerts(exit_state: TradeExitState, side: int, mark: Decimal) -> list[TradeAlert]:
    return [
        name
        for name, level in exit_state.alerts.items()
        if (side if name == "target_reached" else -side) * (mark - level) >= 0
    ]
