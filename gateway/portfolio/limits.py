"""The current risk caps of the account and of each agent, after loss decay."""

from decimal import Decimal

from msgspec import Struct

from gateway.common.clock import MINUTE_MS
from gateway.common.decimals import ZERO
from gateway.model.account import Account, LimitUsage, State
from gateway.model.policy import Policy
from gateway.model.request import Caller
from gateway.portfolio.valuation import get_open_risk_usd


class Caps(Struct, frozen=True):
    trade_usd: Decimal
    market_usd: Decimal
    portfolio_usd: Decimal
    used_usd: Decimal
    decay_usd: Decimal
    recovered_ms: int


def get_decay_window_ms(policy: Policy) -> int:
    return max(1, int(policy.loss_decay_minutes * MINUTE_MS))


def get_portfolio_cap_usd(policy: Policy, account: Account) -> Decimal:
    """Return the cap before decay. Under auto-risk it is the chosen cap, clamped to its bounds."""
    bounds = policy.auto_risk
    if bounds is None or account.chosen_cap_usd is None:
        return policy.max_portfolio_risk_usd
    return min(max(account.chosen_cap_usd, bounds.min_usd), bounds.max_usd)


def get_account_caps(policy: Policy, state: State, now_ms: int, market: str | None = None) -> Caps:
    """With `market`, its overrides apply."""
    cap_usd = get_portfolio_cap_usd(policy, state.account)
    return _build_decayed_caps(policy.get_market_policy(market), state, cap_usd, None, now_ms)


def get_agent_caps(
    policy: Policy, state: State, caller: Caller, now_ms: int, market: str | None = None
) -> Caps:
    """An agent's own caps count its own risk and losses. The account's apply as well."""
    cap_usd = caller.policy.max_portfolio_risk_usd
    if cap_usd == policy.max_portfolio_risk_usd:
        cap_usd = get_portfolio_cap_usd(policy, state.account)
        cap_usd = min(cap_usd, caller.own_cap_usd or cap_usd)
    agent_policy = caller.policy.get_market_policy(market)
    return _build_decayed_caps(agent_policy, state, cap_usd, caller.name, now_ms)


def get_entry_caps(
    policy: Policy, state: State, caller: Caller, now_ms: int, market: str | None
) -> tuple[Caps, Caps]:
    """Return the account's caps and the agent's, which both apply to an entry."""
    return (
        get_account_caps(policy, state, now_ms, market),
        get_agent_caps(policy, state, caller, now_ms, market),
    )


def limit_to_equity_share(cap_usd: Decimal, share_pct: Decimal | None, state: State) -> Decimal:
    if share_pct is None:
        return cap_usd
    return min(cap_usd, max(ZERO, state.get_equity_usd()) * share_pct / 100)


def _build_decayed_caps(
    policy: Policy, state: State, cap_usd: Decimal, agent: str | None, now_ms: int
) -> Caps:
    account = state.account
    usage = account.total if agent is None else account.agents.get(agent) or LimitUsage()
    cap_usd = limit_to_equity_share(cap_usd, policy.max_portfolio_risk_pct, state)
    trade_usd = limit_to_equity_share(
        policy.max_risk_per_trade_usd, policy.max_risk_per_trade_pct, state
    )
    window_ms = get_decay_window_ms(policy)
    decay_usd = usage.losses.get_weight_usd(now_ms, window_ms)
    portfolio_usd = max(ZERO, cap_usd - decay_usd)
    return Caps(
        trade_usd=max(ZERO, trade_usd - decay_usd),
        market_usd=portfolio_usd * policy.max_market_risk_pct / 100,
        portfolio_usd=portfolio_usd,
        used_usd=get_open_risk_usd(state, agent),
        decay_usd=decay_usd,
        recovered_ms=usage.losses.get_recovery_ms(window_ms),
    )


def get_drawdown_pct(peak_usd: Decimal, equity_usd: Decimal) -> Decimal:
    return max(ZERO, 100 - 100 * equity_usd / peak_usd) if peak_usd > 0 else ZERO
