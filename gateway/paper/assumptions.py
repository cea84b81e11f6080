"""How reports describe the paper exchange's fills."""

PAPER_EXECUTION = [
    "Fills are simulated, on an invented book one tick either side of the mark.",
    "There is no latency, queue position or lasting market impact.",
    "Fees are the exchange's base rates, 0.045% to take and 0.015% to make.",
]
