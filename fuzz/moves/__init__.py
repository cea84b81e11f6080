"""All that can happen in a step. Each move takes the world and a source of randomness."""

from collections.abc import Callable
from random import Random

from fuzz.moves import amending, calling, mishaps, owner, prices, trading
from fuzz.world import World

Move = Callable[[World, Random], None]

WEIGHTS: dict[Move, float] = {
    trading.enter: 13,
    trading.enter_oddly: 4,
    trading.send_batch: 2,
    trading.flip: 2,
    trading.close: 6,
    trading.place_stop: 6,
    trading.place_target: 2,
    trading.repeat: 3,
    amending.cancel: 6,
    amending.cancel_all: 1,
    amending.modify: 7,
    amending.set_leverage: 1.5,
    amending.move_margin: 1,
    amending.schedule_cancel: 0.4,
    amending.hand_exit_to_exchange: 0.6,
    amending.ask_the_forbidden: 1.5,
    calling.open_trade: 6,
    calling.open_twap: 1,
    calling.place_order: 1.5,
    calling.tighten_stop: 3,
    calling.set_target: 1,
    calling.close_trade: 2.5,
    calling.set_exits: 1,
    calling.cancel_orders: 1,
    calling.choose_leverage: 0.3,
    calling.look: 1,
    calling.call_again: 1.5,
    prices.drift: 16,
    prices.go_to_an_order: 7,
    prices.jump: 1,
    prices.fill_in_part: 5,
    owner.change_policy: 0.6,
    owner.transfer: 0.5,
    owner.halt: 0.3,
    owner.resume: 3,
    owner.flatten: 0.3,
    owner.unlock: 0.7,
    owner.revoke: 0.2,
    owner.answer_approval: 3,
    owner.trade_by_hand: 1,
    owner.meddle: 1,
    mishaps.die: 1,
    mishaps.toggle_disk: 2,
    mishaps.cut_network: 0.4,
    mishaps.silence_prices: 0.4,
    mishaps.start_storm: 2,
}
