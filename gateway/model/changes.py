"""The state changes of one decision."""

from decimal import Decimal

from msgspec import Struct, field

from gateway.model.account import Account
from gateway.model.client_order_id import build_cloid
from gateway.model.held_order import HeldStatus
from gateway.model.holding import SpotListing, SpotStop
from gateway.model.instrument import Market
from gateway.model.order import Order
from gateway.model.trade import Trade
from gateway.model.trigger_entry import TriggerEntry


class Changes(Struct, omit_defaults=True):
    trades: list[Trade] = []
    orders: list[Order] = []
    cancel: list[tuple[str, str]] = []  # market and cloid; the stop monitor sends it when safe
    cancel_now: list[tuple[str, str]] = []
    # Markets whose native algo orders are to be cancelled.
    cancel_algo_markets: list[str] = field(default_factory=list, name="cancel_passed")
    close: list[tuple[str, str]] = []  # market and trade
    cancel_all_ms: dict[str, int] = {}  # by agent; 0 clears it
    margin_removed_usd: dict[str, Decimal] = {}
    loss_memory_ms: int = 0
    spot_stops: list[SpotStop] = []
    held: list[TriggerEntry] = []  # new or modified
    released: dict[int, HeldStatus] = {}  # by trigger entry ID
    failed: list[TriggerEntry] = []  # released before, each with the orders that were rejected
    paused: dict[str, bool] = {}  # by agent
    listings: tuple[Market, ...] = ()  # of the markets of `trades` and `held`, if new or changed
    spot_listings: tuple[SpotListing, ...] = ()  # likewise

    def generate_cloid(self, account: Account, agent: str, now_ms: int) -> str:
        return build_cloid(agent, now_ms, account.orders_made + len(self.orders))
