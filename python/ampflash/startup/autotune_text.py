"""The calibration prompts. Autotuning checks lower-precision kernels on the model's answers to them."""

import random

QUESTIONS = (
    "Why does a long answer from a language model take so long? Explain it to a programmer.",
    "Write a Python class for an LRU cache whose entries expire. Reply with the code only.",
    "Write the opening of a story about a lighthouse keeper who finds a radio that plays tomorrow's news.",
    "A train leaves at 9:40 at 84 km/h, and a second follows at 10:05 at 119 km/h. When does it catch up? Show how.",
    "Erkläre auf Deutsch, wie eine Wärmepumpe funktioniert, und übersetze jeden Satz ins Japanische.",
    "Invent five customer orders as JSON, each with an id, a date, an address and a list of items with prices.",
)

_ENTRIES = 320  # logbook entries in `long_question`: enough for over 8,192 tokens with any tokenizer
_NAMES = ("Amara", "Bruno", "Chen", "Dalia", "Emil", "Farah", "Goran", "Hana", "Ines", "Jonas", "Kofi", "Leila")
_PORTS = ("Bergen", "Cadiz", "Durban", "Genoa", "Hobart", "Izmir", "Kochi", "Lagos", "Osaka", "Recife", "Tallinn")
_GOODS = ("barley", "copper wire", "coffee", "glassware", "olive oil", "paper", "salt", "spare pumps", "timber", "wool")
_EVENTS = (
    "{name} signed for {count} crates of {goods} from {port}, and paid {price} crowns after a long argument.",
    "A storm held the ship from {port} for {count} hours, so {name} sold the {goods} for only {price} crowns.",
    "Customs found {count} unlisted barrels of {goods}; {name} blamed a clerk in {port} and was fined {price} crowns.",
    "{name} wrote to {port} to order {count} more loads of {goods}, so long as the price stays below {price} crowns.",
)


def long_question() -> str:
    """Asks about the start of a long generated logbook, so that the reply must attend to distant tokens."""
    draw = random.Random(0)

    def entry(day: int) -> str:
        words = {"name": draw.choice(_NAMES), "port": draw.choice(_PORTS), "goods": draw.choice(_GOODS)}
        event = draw.choice(_EVENTS).format(**words, count=draw.randrange(2, 99), price=draw.randrange(100, 9999))
        return f"Day {day}: {event}\n"

    logbook = "".join(map(entry, range(1, _ENTRIES + 1)))
    return f"{logbook}\nRetell days 1 to 5 of this logbook as a story, with all their names and numbers."
