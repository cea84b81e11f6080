"""Repeated and corrected imports, through a running gateway."""

import pytest

from tests.reports.harness import Agent
from tests.support.gateway import Gateway

HEADER = "time,source,market,side,stop,target,text,post\n"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("imports") / "home") as running:
        yield running


@pytest.fixture(scope="module")
def agent(gateway):
    return Agent(gateway, "importer")


def import_rows(agent, *rows, **options):
    summary = agent("import_signals", text=HEADER + "\n".join(rows), **options)
    return tuple(summary[key] for key in ("imported", "known", "withdrawn", "absent"))


def get_counts(agent, source, **filters):
    [card] = agent("get_scorecard", by="source", name=source, **filters)["cards"]
    return card["signals"]


def test_a_file_that_is_saved_again_adds_nothing(agent):
    assert import_rows(agent, "2026-03-01,a,BTC,long,97000,99900,go") == (1, 0, 0, 0)
    assert import_rows(agent, "1 Mar 2026,a,BTCUSDT,Buy,97000.0,99900.00,go") == (0, 1, 0, 0)


def test_a_corrected_row_is_previewed_and_then_withdraws_its_earlier_version(agent):
    first, second = "2026-03-01,b,BTC,long,9700,,one", "2026-03-02,b,ETH,long,2900,,two"
    last, corrected = "2026-03-03,b,SOL,long,140,,three", first.replace("9700", "97000")
    import_rows(agent, first, second, last)
    assert import_rows(agent, corrected, last, preview=True) == (1, 1, 1, 1)
    assert get_counts(agent, "b")["withdrawn"] == 0
    assert import_rows(agent, corrected, last) == (1, 1, 1, 1)
    assert import_rows(agent, corrected, last, replace=True) == (0, 2, 1, 0)
    counts = get_counts(agent, "b")
    assert (counts["calls"], counts["withdrawn"], counts["edits"]) == (2, 2, 0)
    assert len(agent("search_ledger", kind="signal_withdrawal")["rows"]) == 2
    assert import_rows(agent, second) == (1, 0, 0, 0)


def test_every_spelling_of_a_market_is_one_market(agent):
    symbols = ["BTCUSDT", "BTC", "ETH/USDT", "#SOL", "btc-perp", "ETH.", "\uff33\uff2f\uff2c"]
    rows = [f"2026-03-0{day},c,{symbol},long,1,," for day, symbol in enumerate(symbols, 1)]
    import_rows(agent, *rows)
    calls = [get_counts(agent, "c", market=name)["calls"] for name in ("BTC", "eth", "SOLUSDT")]
    assert calls == [3, 2, 2]


def test_two_calls_under_one_post_id_are_two_calls(agent):
    import_rows(agent, "2026-03-01,d,BTC,long,1,,both,7", "2026-03-01,d,ETH,long,1,,both,7")
    for market, text in (("BTC", "both"), ("ETH", "both"), ("ETH", "both"), ("ETH", "edited")):
        agent("record_signal", source="d", post="8", text=text, market=market, side="long")
    counts = get_counts(agent, "d")
    assert (counts["calls"], counts["edits"]) == (4, 1)
