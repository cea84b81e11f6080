"""Hand-computed scenarios. A bar's volume is its signal: 1 long, 2 exit, 3 short."""

from decimal import Decimal

import numpy as np
import pytest

from gateway.backtest.results import backtest_algorithm
from gateway.common.clock import HOUR_MS
from gateway.common.errors import UserError
from gateway.indicators.candle_series import FundingSeries
from tests.support.candles import START_MS, build_candles, build_inputs

RULES = {
    "long": {"entry": "volume == 1", "exit": "volume == 2"},
    "short": {"entry": "volume == 3", "exit": "volume == 2"},
    "stop": {"pct": 2},
    "target": {"pct": 4},
    "risk_usd": 41,  # 2 ETH: the entry may fill 0.5 past 1000, and the stop is 20 from it
}
LONG, EXIT, SHORT = ((1000, 1000, 1000, 1000, signal) for signal in (1, 2, 3))
STOP_OUT = (1000, 1000, 970, 1000)


def run_rows(rows, rules=None, **options):
    return backtest_algorithm(build_inputs(RULES | (rules or {}), build_candles(rows), **options))


def list_trades(result):
    return [
        (
            (trade.entry_time_ms - START_MS) / HOUR_MS,
            (trade.exit_time_ms - START_MS) / HOUR_MS,
            float(trade.entry_price),
            float(trade.exit_price),
            trade.exit_reason,
        )
        for trade in result.trades
    ]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([LONG, 1001, EXIT, 1005, 1006], [(1, 3, 1001, 1005, "signal")]),
        ([LONG, 1010, (1000, 1000, 980, 990)], [(1, 2, 1010, 980, "stop")]),
        ([LONG, (1000, 1040, 999, 1001), 1000], [(1, 1, 1000, 1040, "target")]),
        ([LONG, 1000, (1000, 1050, 970, 1045)], [(1, 2, 1000, 980, "stop")]),
        ([SHORT, 1000, (1000, 1030, 950, 955)], [(1, 2, 1000, 1020, "stop")]),
        ([LONG, 1000, 960], [(1, 2, 1000, 960, "stop")]),
        ([LONG, 1000, (1050, 1050, 970, 970)], [(1, 2, 1000, 1050, "target")]),
        ([SHORT, 1000, 950], [(1, 2, 1000, 950, "target")]),
        ([LONG, LONG, LONG, 1003], [(1, 4, 1000, 1003, "end")]),
        ([LONG, SHORT, 1002, 1001], [(1, 2, 1000, 1002, "reversal"), (2, 4, 1002, 1001, "end")]),
        ([1000, LONG], []),
    ],
)
def test_fills(rows, expected):
    assert list_trades(run_rows(rows)) == expected


def test_levels_are_measured_from_the_signal_bar():
    rows = [(1000, 1005, 995, 1000)] * 3 + [(1000, 1005, 995, 1000, 1), 1003]
    for stop, target, expected in (
        ({"atr": 1.5, "atr_period": 2}, {"r": 3}, (985, 1045)),
        ({"price": "low - 0.04"}, {"atr": 2, "atr_period": 2}, (995 - 0.04, 1020)),
    ):
        [trade] = run_rows(rows, {"stop": stop, "target": target}).trades
        assert (float(trade.stop_price), float(trade.target_price)) == expected
    assert run_rows(rows, {"stop": {"atr": 1}}).trades == []  # the ATR is still warming up


def test_fees_slippage_and_funding():
    funding = FundingSeries(START_MS + HOUR_MS * np.arange(1, 3) + 40, np.array([0.5, 0.002]))
    costs = {"taker_fee_pct": "0.1", "slippage_pct": "0.1", "funding_rate_pct": "0.01"}
    result = run_rows([LONG, 1000, EXIT, 1010, 1010], funding=funding, **costs)
    [trade] = result.trades
    # The limit is 1001.6, so a unit risks 21.6, and 1.9816 in fees.
    assert (trade.size, trade.entry_price) == (Decimal("1.7386"), 1001)
    assert trade.exit_price == Decimal("1008.9")  # 1008.99, rounded down to the tick
    assert trade.funding_usd == -trade.size * Decimal("2.1")  # at 02:00, and the default at 03:00
    assert float(trade.fees_usd) == pytest.approx(1.7386 * 2.0099, abs=1e-6)
    assert trade.pnl_usd == trade.size * Decimal("7.9") - trade.fees_usd + trade.funding_usd
    assert result.equity.equity_usd[-1] == round(10_000 + float(trade.pnl_usd), 2)
    assert result.equity.equity_usd[1] == round(10_000 - 1.7386 * (1 + 1.001 + 2), 2)
    assert result.buy_and_hold.return_pct == 1


def test_slippage_past_the_band_is_refused():
    assert set(run_rows([LONG, 1000], slippage_pct="1").refusals) == {"entry_deviation"}


def test_a_gap_past_liquidation_loses_the_margin():
    [trade] = run_rows([LONG, 1000, 500]).trades
    assert (trade.exit_reason, trade.exit_price, trade.pnl_usd) == ("liquidation", 900, -200)
    [trade] = run_rows([LONG, 1000, 500], policy={"margin_mode": "cross"}).trades
    assert (trade.exit_reason, trade.pnl_usd) == ("stop", -1000)


def test_a_lower_leverage_adds_margin_to_the_held_trade():
    # The second stop is past the liquidation price at 10x, so the leverage falls to 3x.
    stop = {"price": "where(close > 1000, 700, 980)"}
    rules = {"stop": stop, "pyramiding": 2, "target": {"pct": 50}, "risk_usd": 10}
    result = run_rows([LONG, (1000, 1001, 1000, 1001, 1), 1000, (1000, 1000, 690, 700)], rules)
    exits = [(trade.exit_price, trade.exit_reason) for trade in result.trades]
    assert exits == [(980, "stop"), (700, "stop")]


def test_funding_can_liquidate_a_position():
    # The margin is 200, maintenance takes 40, and each hour costs 18.
    result = run_rows([LONG] + [1000] * 30, funding_rate_pct="0.9")
    assert list_trades(result) == [(1, 10, 1000, 1000, "liquidation")]


@pytest.mark.parametrize(
    ("policy", "code", "trade_count"),
    [
        ({"max_risk_per_trade_usd": 40}, "trade_risk_cap", 0),
        ({"max_risk_per_trade_usd": 50, "loss_decay_minutes": 600}, "trade_risk_cap", 1),
        ({"min_reward_to_risk": 3}, "reward_to_risk", 0),
        ({"max_trades_per_day": 2}, "daily_trade_cap", 2),
        ({"max_daily_loss_usd": 80}, "daily_loss_cap", 3),
        ({"max_drawdown_pct": "0.7"}, "drawdown_lockout", 2),
        ({"allowed_markets": ["BTC"]}, "market_not_allowed", 0),
        ({"max_consecutive_losses": {"count": 1, "pause_minutes": 600}}, "consecutive_losses", 1),
        ({"blackout": {"impact": "high"}}, "blackout", 0),
        (
            {"trading_hours": {"timezone": "UTC", "from": "00:00", "to": "02:00"}},
            "outside_trading_hours",
            1,
        ),
    ],
)
def test_the_policy_refuses(policy, code, trade_count):
    result = run_rows([LONG, STOP_OUT] * 4, policy=policy)
    assert len(result.trades) == trade_count
    assert {key: value.count for key, value in result.refusals.items()} == {code: 4 - trade_count}


def test_an_open_profit_sets_the_peak_for_the_lockout():
    result = run_rows(
        [LONG, 1000, 1035, 1000, EXIT, LONG, 1000], policy={"max_drawdown_pct": "0.5"}
    )
    assert result.locked_out_ms == START_MS + 4 * HOUR_MS
    assert set(result.refusals) == {"drawdown_lockout"}


def test_size_follows_the_caps_and_account_leverage():
    policy = {"max_risk_per_trade_usd": 82}
    assert run_rows([LONG, 1000], {"risk_usd": None}, policy=policy).trades[0].size == 4
    result = run_rows([LONG, 1000], policy={"max_account_leverage": "0.1"})
    assert Decimal("0.98") < result.trades[0].size < 1
    assert result.size_limits == {"account_leverage_cap": 1}


def test_a_required_target_is_added_and_reported():
    result = run_rows([LONG, 1000], {"target": None}, policy={"min_reward_to_risk": 1})
    assert result.trades[0].target_price == 1040
    assert "default target" in result.notes[0]


def test_cooldown_pyramiding_and_opposite_signals():
    def list_entry_bars(rows, rules):
        return [trade[0] for trade in list_trades(run_rows(rows, rules))]

    rows = [LONG, (*STOP_OUT, 1), LONG, LONG, 1000]
    assert list_entry_bars(rows, {}) == [1, 2]
    assert list_entry_bars(rows, {"cooldown_bars": 2}) == [1, 4]
    assert list_entry_bars([LONG] * 6, {"pyramiding": 3}) == [1, 2, 3]
    assert list_entry_bars([LONG, SHORT, 1000], {"opposite_signal": "ignore"}) == [1]
    assert list_entry_bars([LONG, 1000], {"short": {"entry": "volume == 1"}}) == []


def test_limit_entries():
    rules = {"order": {"type": "limit", "offset_pct": 0.5, "expiry_bars": 2}}
    touch, through = (1000, 1000, 995, 1000), (1000, 1050, 994, 1000)
    assert run_rows([LONG, touch, touch, through], rules).trades == []
    result = run_rows([LONG, touch, through, 1000], rules, maker_fee_pct="0.1")
    assert list_trades(result) == [(2, 4, 995, 1000, "end")]  # the high may have come first
    assert float(result.trades[0].fees_usd) == pytest.approx(0.995 * float(result.trades[0].size))
    assert list_trades(run_rows([LONG, STOP_OUT], rules)) == [(1, 1, 995, 980, "stop")]
    hours = {"trading_hours": {"timezone": "UTC", "from": "00:00", "to": "02:00"}}
    assert run_rows([LONG, touch, through], rules, policy=hours).trades == []


@pytest.mark.parametrize(
    ("exits", "expected"),
    [
        ({"trailing_pct": 1}, (1, 4, 1000, 1019.7, "stop")),
        ({"break_even_at_r": 1}, (1, 5, 1000, 1000, "stop")),
        ({"pull_back_pct": 50}, (1, 5, 1000, 1010, "pull_back")),
        ({"max_age_minutes": 120}, (1, 3, 1000, 1025, "max_age")),
        ({"stale_peak_minutes": 60}, (1, 4, 1000, 1025, "stale_peak")),
    ],
)
def test_automatic_exits(exits, expected):
    rows = [LONG, (1000, 1005, 1000, 1005), (1005, 1030, 1005, 1025), 1025]
    rows += [(1025, 1025, 1010, 1010), (1010, 1010, 990, 990)]
    assert list_trades(run_rows(rows, {"exits": exits})) == [expected]
    assert list_trades(run_rows(rows, policy={"exits": exits})) == [expected]


def test_markets_share_the_caps_and_may_cover_different_times():
    ether = build_candles([LONG, 1000, 1000, 1010])
    solana = build_candles([LONG, LONG, 1000, LONG, 1000, 1005], "SOL", start_ms=START_MS + HOUR_MS)
    inputs = build_inputs(RULES, ether, solana, policy={"max_portfolio_risk_usd": 60})
    result = backtest_algorithm(inputs)
    assert list_trades(result) == [(1, 4, 1000, 1010, "end"), (5, 7, 1000, 1005, "end")]
    assert result.refusals["portfolio_risk_cap"].count == 2
    assert {name: card.pnl_usd for name, card in result.scorecard.items()} == {"ETH": 20, "SOL": 10}
    assert result.equity.equity_usd == [10_000] * 3 + [10_020] * 3 + [10_030]


def test_the_range_limits_trading_and_keeps_earlier_signals():
    window = {"start_ms": START_MS + 3 * HOUR_MS, "end_ms": START_MS + 5 * HOUR_MS}
    result = run_rows([SHORT, 1000, LONG, 1000, 1002, 500], **window)
    assert list_trades(result) == [(3, 5, 1000, 1002, "end")]
    with pytest.raises(UserError, match="fewer than 2"):
        run_rows([1000] * 5, start_ms=START_MS + 9 * HOUR_MS)
    with pytest.raises(UserError, match="cannot be combined"):
        run_rows([1000] * 5, {"interval": "15m"})


@pytest.mark.parametrize("entry", ["volume > 0", "obv() > 0", 'interval("2h", mfi(3)) > 50'])
def test_an_expression_on_volume_needs_candles_with_volume(entry):
    rows = [(1000, 1000, 1000, 1000, 0)] * 10
    with pytest.raises(UserError, match="ETH have no volume"):
        run_rows(rows, {"long": {"entry": entry}, "short": None})
    assert run_rows(rows, {"long": {"entry": "close > 0"}, "short": None}).trades


def test_unsuitable_candles_are_explained():
    offset = build_candles([1000] * 5, "SOL", start_ms=START_MS + HOUR_MS // 2)
    with pytest.raises(UserError, match="must open at the same times"):
        backtest_algorithm(build_inputs(RULES, build_candles([1000] * 5), offset))
    with pytest.raises(UserError, match="not a perpetual"):
        backtest_algorithm(build_inputs(RULES, build_candles([1] * 5, "PURR/USDC")))
    with pytest.raises(UserError, match="its tick is"):
        backtest_algorithm(build_inputs(RULES, build_candles([1e-7] * 5, "PEPE")))
    result = backtest_algorithm(build_inputs(RULES, build_candles([(*[1e-5] * 4, 1)] * 5, "PEPE")))
    assert result.trades == []
    assert any("distorts fills" in note for note in result.notes)
