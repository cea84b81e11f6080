"""The order books that exits trade against. An account cannot trade with its own orders."""

from collections import defaultdict
from decimal import Decimal

from gateway.model.account import State
from gateway.model.depth import BookDepth


def update_exit_books(state: State) -> None:
    """Call as a book arrives: it goes on listing an order that is cancelled later."""
    exit_books, account = state.runtime.exit_books, state.account
    for market in {position.market for position in account.own_positions.values()}:
        book = state.markets.book_depths.get(market)
        if book is None or (market in exit_books and exit_books[market][0] is book):
            continue
        sizes: dict[tuple[int, Decimal], Decimal] = defaultdict(Decimal)
        for position in account.list_positions(market):
            for order in position.orders.values():
                if order.tif and not order.is_immediate:
                    sizes[order.side, order.price] += order.remaining
        exit_books[market] = book, book.subtract_orders(sizes) if sizes else book


def get_exit_book(state: State, market: str) -> BookDepth | None:
    book, books = state.markets.book_depths.get(market), state.runtime.exit_books.get(market)
    return books[1] if books and books[0] is book else book
