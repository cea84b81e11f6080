"""A holding's outdated price raises neither the equity nor its peak."""

from decimal import Decimal

from tests.oms.test_spot import BUDGETS, MODES, PAIR, buy, prepare
from tests.support.harness import engine_scenario
from tests.support.wire_orders import long_bracket


@MODES
@engine_scenario(BUDGETS)
async def test_a_buy_that_fills_after_a_gap_shows_no_gain_at_the_old_quote(harness, mode):
    await prepare(harness, mode)
    await harness.place(buy(11))
    harness.stop_prices()
    harness.exchange.set_price(PAIR, Decimal("0.6"))
    await harness.place(buy(80))
    await harness.wait(6)
    assert harness.engine.state.account.peak_usd <= (10_000 if mode != "disabled" else 10_060)


@engine_scenario(BUDGETS)
async def test_a_price_from_before_a_restart_does_not_raise_the_peak(harness):
    await prepare(harness, "unifiedAccount")
    await harness.place(buy(95))
    await harness.place(*long_bracket())
    await harness.kill()
    harness.exchange.set_price(PAIR, Decimal("0.2"))
    harness.exchange.set_price("ETH", Decimal(3200))
    await harness.wait(5)
    await harness.start()
    await harness.wait(20)
    assert harness.engine.state.account.peak_usd == 10_000
