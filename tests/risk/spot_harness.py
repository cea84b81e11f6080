"""`RiskHarness` with a spot pair at 10, in whole lots, and an outcome at 0.5."""

from gateway.model import events
from gateway.model.holding import list_spot_orders
from gateway.model.instrument import SpotMarket, create_outcome_market
from tests.risk.harness import RiskHarness, dec
from tests.risk.text import format_value
from tests.support.wire_orders import limit

PAIR = SpotMarket("@7", 10_007, 0, (), token="ABC", symbol="ABC/USDC")
OUTCOME = create_outcome_market(1, 0, "Yes", "Rain", "It rains.")
BUDGETS = {"spot": {"max_cost_usd": 200}, "outcomes": {"max_cost_usd": 50}}


def buy(size, price=10, tif="Ioc", market=PAIR):
    return limit(True, price, size) | {"a": market.asset, "t": {"limit": {"tif": tif}}}


def sell(size, price=9, tif="Ioc", market=PAIR):
    return buy(size, price, tif, market) | {"b": False}


class SpotHarness(RiskHarness):
    def __init__(self, *, mode="standard", **keys):
        super().__init__(BUDGETS, **keys)
        self.account.mode = mode
        self.state.markets.update_spot([PAIR, OUTCOME])
        self.set_mark(10, PAIR.name)
        self.set_mark("0.5", OUTCOME.name)

    def __getitem__(self, name):
        for order in list_spot_orders(self.account.spot_positions):
            if name == order.cloid or f"#{name}" == format_value(order.cloid):
                return order
        return super().__getitem__(name)

    def send_order(self, wire, **options):
        """Decide `wire`, and return its order. One that can rest is acknowledged."""
        order = self.decide_and_apply([wire], **options).placed[0]
        if not order.is_immediate:
            self.acknowledge_orders(order.cloid)
        return order

    def fill_spot_order(self, order, size=None, price=None, fee=0, fee_size=0):
        size = size or order.size
        details = events.SpotFill(dec(size), order.agent, dec(fee_size), dec(1))
        self.fill_order(order.cloid, size, price or order.price, fee, spot=details)

    def buy_tokens(self, size=5, price=10, market=PAIR, **options):
        self.fill_spot_order(self.send_order(buy(size, price, market=market), **options))
        return self

    def sell_externally(self, size, price, *, market=PAIR, fee=0, is_settlement=False):
        details = events.SpotFill(dec(size), lot=dec(1), is_settlement=is_settlement)
        self.apply_fill(-1, size, price, fee, market=market.name, spot=details)

    def get_holding(self, agent="bot", market=PAIR):
        return self.account.spot_positions[market.name].holdings[agent]
