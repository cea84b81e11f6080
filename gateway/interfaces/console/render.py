"""Template rendering. All values are escaped, and no template marks a value as safe."""

import asyncio
import re
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from gateway.common.cooperative import collect_cooperatively, end_time_slice
from gateway.model.rejection import format_usd
from gateway.node.wallets.authorization import format_utc
from gateway.reports.event_formatter import format_signed_usd

if TYPE_CHECKING:
    from jinja2 import Environment, Template

TEMPLATES = Path(__file__).with_name("templates")
MISSING_VALUE = "\N{EN DASH}"

Amount = Decimal | str | float | None


def _format_usd(amount: Amount) -> str:
    return MISSING_VALUE if amount is None else format_usd(Decimal(amount)).replace("$-", "-$")


def _format_pnl(amount: Amount) -> str:
    return MISSING_VALUE if amount is None else format_signed_usd(Decimal(amount))


def _get_tone(amount: Amount) -> str:
    cents = round(Decimal(amount or 0), 2)
    return "good" if cents > 0 else "bad" if cents < 0 else "plain"


def _format_number(amount: Amount, decimals: int = 8) -> str:
    return MISSING_VALUE if amount is None else f"{round(Decimal(amount), decimals).normalize():,f}"


def _format_ratio(value: Amount, unit: str = "", decimals: int = 2) -> str:
    return MISSING_VALUE if value is None else f"{Decimal(value):z,.{decimals}f}{unit}"


def _format_price(amount: Decimal | str | None) -> str:
    """Round to six significant digits: an average price has more than a tradable price."""
    return (
        MISSING_VALUE
        if amount is None
        else _format_number(amount, max(1, 5 - Decimal(amount).adjusted()))
    )


def _format_duration(seconds: float) -> str:
    return _format_time_units(max(0, round(seconds))).replace(" ", "\N{NO-BREAK SPACE}")


def _format_time_units(seconds: int) -> str:
    for size, unit, part, part_unit in ((86_400, "d", 3600, "h"), (3600, "h", 60, "min")):
        if seconds >= size:
            return f"{seconds // size} {unit} {seconds % size // part} {part_unit}"
    return f"{seconds // 60} min {seconds % 60} s" if seconds >= 60 else f"{seconds} s"


def _shorten_addresses(text: str) -> str:
    """Abbreviate each address in `text` to its first and last four digits."""
    return re.sub(r"(0x[0-9a-f]{4})[0-9a-f]{32}([0-9a-f]{4})\b", r"\1…\2", text)


def _format_setting(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(value) or "none"
    return "not set" if value is None else str(value)


def _format_label(code: str) -> str:
    return code.replace("_", " ").capitalize()


def _format_sentence(text: str) -> str:
    return text[:1].upper() + text[1:].removesuffix(".") + "."


def _encode_query(fields: dict[str, Any]) -> str:
    return urlencode({key: value for key, value in fields.items() if value not in (None, "")})


_FILTERS = {
    "usd": _format_usd,
    "pnl": _format_pnl,
    "tone": _get_tone,
    "number": _format_number,
    "ratio": _format_ratio,
    "price": _format_price,
    "duration": _format_duration,
    "utc": format_utc,
    "short": _shorten_addresses,
    "setting": _format_setting,
    "label": _format_label,
    "sentence": _format_sentence,
    "query": _encode_query,
}


@cache
def _get_environment() -> Environment:
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= _FILTERS
    return environment


_compiled: dict[str, Template] = {}


def _compile_template(name: str) -> Template:
    """Compile `name` and its includes. This takes tens of milliseconds: call it in a thread."""
    from jinja2.meta import find_referenced_templates

    environment = _get_environment()
    source = (TEMPLATES / name).read_text(encoding="utf-8")
    for part in filter(None, find_referenced_templates(environment.parse(source))):
        if part not in _compiled:
            _compile_template(part)
    return _compiled.setdefault(name, environment.get_template(name))


async def render_template(template: str, /, **variables: Any) -> str:
    """`variables` must be copies of mutable state, since orders are processed during rendering."""
    name = f"{template}.html"
    compiled = _compiled.get(name) or await asyncio.to_thread(_compile_template, name)
    await end_time_slice()  # `variables` were computed in the current time slice
    return "".join(await collect_cooperatively(compiled.generate(variables)))
