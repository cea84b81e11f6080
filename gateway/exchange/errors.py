"""Failures of requests to the exchange."""

NOT_SENT_STATUS = 503  # of a request that had no connection


class ExchangeError(Exception):
    """No usable response. An action may or may not have been executed."""


class RequestRejectedError(ExchangeError):
    """The request was certainly not executed: no connection, no request weight, or HTTP 4xx."""

    def __init__(self, reason: str, status: int = NOT_SENT_STATUS) -> None:
        super().__init__(reason)
        self.status = status


def check_status(status: int, body: bytes) -> bytes:
    """Return `body` for HTTP 200. Raise `RequestRejectedError` for 4xx, else `ExchangeError`."""
    if status == 200:
        return body
    reason = f"the exchange answered {status}: {body[:200].decode(errors='replace')}"
    raise RequestRejectedError(reason, status) if 400 <= status < 500 else ExchangeError(reason)
