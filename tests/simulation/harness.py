"""A scripted simulation. The auditor checks every step."""

from contextlib import contextmanager
from decimal import Decimal
from functools import partial

from fuzz.episode import flatten_and_verify
from fuzz.moves.orders import build_limit_order, build_trigger_order
from fuzz.scenario import Scenario
from fuzz.simulation import ADDRESS, Simulation
from gateway.model.policy import Policy
from gateway.protocol import actions


class SimulationHarness:
    """One agent, ann, trades ETH, which starts at 3000. Numbers are given as text or integers."""

    def __init__(self, simulation):
        self.simulation, self.market = simulation, simulation.exchange.get_market("ETH")
        self.force = simulation.faults.force

    def order(self, side, size, price, tif="Ioc", reduce=False):
        return build_limit_order(self.market, side, Decimal(size), Decimal(price), tif, reduce)

    def stop(self, size, level, side=-1):
        return build_trigger_order(self.market, side, Decimal(size), Decimal(level), is_stop=True)

    def target(self, size, level, side=-1):
        return build_trigger_order(self.market, side, Decimal(size), Decimal(level), is_stop=False)

    def bracket(self, size="0.1", price=3010, tif="Ioc", stop=2950):
        return [self.order(1, size, price, tif), self.stop(size, stop), self.target(size, 3200)]

    def send(self, action, seconds=0.5):
        """Returns the answer, or None if there is none yet."""
        action = actions.PlaceOrders(action, "na") if isinstance(action, list) else action
        return self._run_and_get_response(
            partial(self.simulation.send, "ann", action), "response", seconds
        )

    def call(self, name, seconds=0.5, has_key=True, **arguments):
        call = partial(self.simulation.call, "ann", name, arguments, has_key=has_key)
        return self._run_and_get_response(call, "outcome", seconds)

    def _run_and_get_response(self, move, kind, seconds):
        start_time = self.simulation.loop.time()
        self.simulation.step(move, seconds)
        responses = [
            event[-1]
            for event in self.simulation.traced
            if event[1] == kind and event[0] >= start_time
        ]
        return responses[-1] if responses else None

    def do(self, move, *arguments, seconds=0.5, **options):
        self.simulation.step(partial(move, *arguments, **options), seconds)

    def wait(self, seconds):
        self.simulation.step(lambda: None, seconds)

    def jump_to(self, price, seconds=0.5):
        self.do(self.simulation.exchange.set_price, "ETH", Decimal(price), seconds=seconds)

    def fill(self, order, size, seconds=0.5):
        """Take part of a resting order."""
        self.do(self.simulation.exchange.sweep_price, "ETH", order.limit_px, seconds=0)
        self.do(
            self.simulation.exchange.fill_resting,
            ADDRESS,
            order.oid,
            Decimal(size),
            seconds=seconds,
        )

    def cancel(self, *orders, seconds=0.5):
        return self.send(
            actions.Cancel([actions.OidRef(1, order.oid) for order in orders]), seconds
        )

    def cancel_externally(self, order, seconds=0.5):
        action = actions.Cancel([actions.OidRef(1, order.oid)])
        self.do(self.simulation.exchange.run_unsigned_action, ADDRESS, action, seconds=seconds)

    @property
    def held(self):
        return self.simulation.account.get_position_size("ETH")

    def orders(self, kind=None):
        """The open ones: "sl", "tp", or else the limit orders."""
        return [order for order in self.simulation.account.orders.values() if order.tpsl == kind]

    def stops(self):
        return sorted(
            (order.trigger_px, order.size) for order in self.orders("sl") if not order.dormant
        )


@contextmanager
def create_harness(policy=None, **scenario):
    """It ends with a flatten, after which nothing may be left."""
    policy = Policy.model_validate(policy or {})
    scenario = {"coins": ("ETH",), "agents": {"ann": Policy()}} | scenario
    with Simulation(Scenario(0, policy=policy, **scenario)) as simulation:
        harness = SimulationHarness(simulation)
        # As after a first entry, so that the next does not wait for the live price.
        harness.do(simulation.process.engine.state.markets.watchlist.watch, ["ETH"], seconds=1)
        yield harness
        flatten_and_verify(simulation)
