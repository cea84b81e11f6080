"""An order's status in a reply is recorded, so one of the wrong shape must not be read."""

import pytest

from gateway.oms.results import ActionResult

FILLED = {"oid": 7, "totalSz": "0.1", "avgPx": "3000"}


@pytest.mark.parametrize(
    "status",
    [
        {"resting": {"oid": True}},
        {"filled": FILLED | {"oid": True}},
        {"filled": FILLED | {"totalSz": "NaN"}},
        {"filled": FILLED | {"avgPx": "new"}},
    ],
)
def test_a_status_with_a_malformed_number_is_unrecognised(status):
    result = ActionResult(1, {"data": {"statuses": [status, {"filled": FILLED}]}})
    malformed, filled = result.parse_statuses()
    assert (malformed, filled.oid) == (None, 7)
