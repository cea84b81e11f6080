"""Unknown fields, statuses, ledger types and shapes in the exchange's replies and frames."""

import json
from copy import deepcopy
from random import Random

import pytest

from gateway.paper.connection import Connection
from gateway.paper.limits import REAL_LIMITS
from gateway.protocol.actions import parse_action
from tests.paper.trader import USER
from tests.support.harness import engine_scenario
from tests.support.wire_orders import (
    D,
    btc_long_bracket,
    cancel_action,
    long_bracket,
    orders,
    resting_long_bracket,
    sell,
)

NEW_VALUES = [None, "new", "NaN", [], {}, {"new": [1]}, 1.5, True]
NEW_LEDGER_DELTAS = [
    {"type": "new", "usdc": "1.0"},
    {"type": "new", "amount": {"usd": 1}, "user": 5},
]


def find_objects(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from find_objects(child)


def add_fields(random, document):
    for node in list(find_objects(document)):
        if "mids" not in node and random.random() < 0.3:
            node["newField"] = deepcopy(random.choice(NEW_VALUES))


def rename_statuses(random, document):
    for node in list(find_objects(document)):
        if "order" in node and "status" in node and random.random() < 0.5:
            node["status"] = "newStatus"
        if isinstance(node.get("statuses"), list) and random.random() < 0.3:
            node["statuses"][0] = random.choice(["newStatus", {"newStatus": {"oid": 1}}])


def add_ledger_types(random, document):
    for node in list(find_objects(document)):
        if rows := node.get("nonFundingLedgerUpdates"):
            rows.insert(0, rows[0] | {"delta": deepcopy(random.choice(NEW_LEDGER_DELTAS))})
    if isinstance(document, list) and document and "delta" in (document[0] or {}):
        document.insert(0, document[0] | {"delta": deepcopy(random.choice(NEW_LEDGER_DELTAS))})


def change_shapes(random, document):
    nodes = [node for node in find_objects(document) if node]
    if nodes and random.random() < 0.3:
        node = random.choice(nodes)
        key = random.choice(list(node))
        if key == "coin" or random.random() < 0.3:  # another coin is a false fact, not a shape
            del node[key]
        else:
            node[key] = deepcopy(random.choice(NEW_VALUES))


def install_mutations(harness, monkeypatch, random, mutations):
    def mutate(text):
        document = json.loads(text)
        for mutation in mutations:
            mutation(random, document)
        return json.dumps(document)

    def wrap(call):
        async def mutated_call(*arguments, **options):
            return mutate(await call(*arguments, **options)).encode()

        return mutated_call

    iterate = Connection.__aiter__

    async def iterate_mutated(socket):
        async for text in iterate(socket):
            yield mutate(text)

    monkeypatch.setattr(Connection, "__aiter__", iterate_mutated)
    harness.link.info, harness.link.act = wrap(harness.link.info), wrap(harness.link.act)
    harness.link.drop_sockets()


async def trade_randomly(harness, random):
    for _ in range(14):
        entries = [order for order in harness.open if not order.reduce_only]
        match random.randrange(7):
            case 0:
                await harness.submit(orders(*long_bracket("0.03")))
            case 1:
                await harness.submit(orders(*resting_long_bracket("0.04")))
            case 2 if entries:
                harness.fill(entries[0].oid, min(entries[0].size, D("0.01")))
            case 3 if harness.get_active_stops():
                harness.send_external_action(
                    parse_action(cancel_action(harness.get_active_stops()[0].oid))
                )
            case 4:
                await harness.submit(orders(sell("0.01", reduce=True)))
            case 5:
                harness.exchange.transfer(USER, D(100))
            case _:
                harness.link.drop_sockets()
        await harness.wait(random.uniform(1, 6))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("changes_shapes", [False, True])
@engine_scenario(limits=REAL_LIMITS, allow_unprotected=True)
async def test_mutated_replies_and_frames_never_stop_the_loop(
    harness, monkeypatch, changes_shapes, seed
):
    """The scenario also fails on any logged error. Only a changed shape has to end."""
    random, mutations = Random(seed), [add_fields, rename_statuses, add_ledger_types]
    await harness.place(*long_bracket("0.05"))
    await harness.place(*resting_long_bracket("0.04"))
    install_mutations(harness, monkeypatch, random, mutations)
    if changes_shapes:
        mutations.append(change_shapes)
    await trade_randomly(harness, random)
    del mutations[3:]
    await harness.wait(70)
    assert (harness.status.doubt, harness.list_unprotected_markets()) == (None, [])
    assert harness.status.equity_usd == round(harness.exchange.get_equity(USER), 2)
    assert sum(trade.size for trade in harness.status.trades) == harness.get_position_size()
    if not changes_shapes:
        assert sum(
            stop_order.size for stop_order in harness.get_active_stops()
        ) <= harness.get_position_size() + D("0.2")
    await harness.submit(orders(*btc_long_bracket("0.001")))
    assert harness.get_position_size("BTC") == D("0.001")
