"""The built-in long text: a generated chronicle of a port, in prose, tables and code.

Each person keeps a trade, a town and a ship throughout. Many tokens can thus be predicted only from a mention far back,
so the text's perplexity depends on the whole KV cache.
"""

import random
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

_SYLLABLES = "al bar cor dun el fen gar hol is jor kel lin mar nor os per ran sel tor ul ven wil"
_WORDS = {
    "trade": "baker cooper weaver smith pilot surgeon printer mason brewer clerk tailor carpenter",
    "goods": "salt timber wool copper barley rope glass paper honey iron linen tar",
    "weather": "fog rain frost wind heat snow hail calm",
    "day": "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
    "place": "market quay chapel mill bridge tavern lighthouse courthouse",
    "mood": "glad angry puzzled tired proud afraid curious ashamed",
}
_SENTENCES = (
    "On {day} the {weather} kept {a.name}, the {a.trade} from {a.town}, waiting at the {place}.",
    "{a.name} sold {n} crates of {goods} to {b.name} at {price} marks each, which came to {total} marks.",
    'At the {place}, {a.name} asked, "Has anyone seen the {b.ship}?" It is the ship of {b.name}.',
    "A letter came from {a.town} for {a.name}, who read it twice and seemed {mood}.",
    "Nobody could say why the {a.trade} {a.name} had quarrelled with the {b.trade} {b.name} over some {goods}.",
    "{a.name} sailed the {a.ship} home to {a.town}, although {b.name} had warned of {weather}.",
    "The council met at the {place} and fined {a.name} of {a.town} {n} marks, of which {b.name} lent half.",
    "If the {weather} lasts until {day}, wrote {a.name}, the {a.ship} will not bring the {goods} in time.",
    "{b.name} was {mood} to hear that {a.name} still works as a {a.trade}, and said so to everyone at the {place}.",
    "There were {n} barrels in the store and {price} on the {a.ship}, so the clerk wrote down {sum}.",
)
_ROW = "| {a.name} | {a.town} | {goods} | {n} | {price} | {total} |"
_CODE = '''\
```python
def duty_on_{goods}(cargo: dict[str, int], owner: str) -> int:
    """{a.name}, who owns the {a.ship}, pays nothing on the first {n} crates."""
    crates = cargo.get("{goods}", 0)
    if owner == "{a.name}":
        crates = max(0, crates - {n})
    return crates * {price}
```'''


class _Person(NamedTuple):
    name: str
    trade: str
    town: str
    ship: str


def chapters() -> Iterator[str]:
    """Yields chapters without end, the same on every call."""
    rng = random.Random(0)
    people: list[_Person] = []

    def name(syllables: int) -> str:
        return "".join(rng.choices(_SYLLABLES.split(), k=syllables)).title()

    def filled(template: str) -> str:
        (a, b), n, price = rng.sample(people, 2), rng.randint(2, 40), rng.randint(2, 12)
        words = {kind: rng.choice(choices.split()) for kind, choices in _WORDS.items()}
        return template.format(a=a, b=b, n=n, price=price, total=n * price, sum=n + price, **words)

    for number in count(1):
        new = [_Person(name(3), rng.choice(_WORDS["trade"].split()), f"{name(1)}wick", name(2)) for _ in range(2)]
        people += new
        arrivals = " ".join(f"{p.name}, a {p.trade} from {p.town}, arrived on a ship called the {p.ship}." for p in new)
        prose = (" ".join(map(filled, rng.sample(_SENTENCES, rng.randint(3, 6)))) for _ in range(3))
        table = ["| Seller | Town | Goods | Crates | Price | Total |", "|---" * 6 + "|", *map(filled, [_ROW] * 4)]
        ending = "\n".join(table) if number % 2 else filled(_CODE)
        yield "\n\n".join([f"## Week {number}", arrivals, *prose, ending, ""])
