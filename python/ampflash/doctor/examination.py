"""Which checks run, in which order, and how long each may take."""

import os
from itertools import islice, permutations

from ampflash.doctor import links, machine, self_test, speed
from ampflash.doctor.findings import Check, Finding, Status
from ampflash.doctor.isolation import isolated
from ampflash.doctor.long_context.check import check_long_context
from ampflash.doctor.precision import check_precisions
from ampflash.doctor.speculation import check_model
from ampflash.options import EngineOptions
from ampflash.startup.devices import CPU

TIMEOUT_SECONDS = 30.0
# For checks that start an engine. It is longer than the engine's own time-outs, and leaves time for the driver to
# compile the kernels from PTX, which happens once on a card newer than Ada.
_ENGINE_TIMEOUT_SECONDS = 300.0
_STUCK_CARD = "See nvidia-smi and `dmesg`."


def examine_machine(options: EngineOptions) -> Check[None]:
    """Checks the host, the cards, their kernels and their speed.

    Of `options`, only the choice of cards and of the all-reduce is used.
    """
    yield from isolated("host", machine.check_host(), TIMEOUT_SECONDS)
    devices = (yield from isolated("cards", machine.check_cards(options), TIMEOUT_SECONDS, _STUCK_CARD)) or (CPU,)
    if CPU not in devices:
        yield from _examine_copies(devices)
        yield from isolated("NCCL", links.check_nccl(needed=len(set(devices)) > 1), TIMEOUT_SECONDS)
    yield from _examine_kernels(devices, try_host_all_reduce=not options.disable_custom_all_reduce)
    if CPU not in devices:
        yield from _examine_speed(devices)


def examine_model(options: EngineOptions, max_tokens: int, at_length: bool, own_text: str | None) -> Check[None]:
    """Checks the user's model, then measures what each lossy option costs on it.

    There is no time limit, as a download may take hours. The engine detects a hung card by itself.
    """
    if served := (yield from isolated("model", check_model(options, max_tokens))):
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # all is downloaded by now, and bars would clutter the report
        yield from check_precisions(options, served, max_tokens)
        if at_length:
            yield from check_long_context(options, served, max_tokens, own_text)
        else:
            yield Finding(Status.INFO, "long context", "Not measured. Add --long, or --text with a file of your own.")
    else:
        yield Finding(Status.INFO, "KL", "Not measured, as the model's check did not finish.")


def _examine_copies(devices: tuple[int, ...]) -> Check[None]:
    for source, destination in dict.fromkeys(permutations(devices, 2)):
        check = links.check_copy(source, destination)
        for finding in isolated(f"copy {source} > {destination}", check, TIMEOUT_SECONDS, links.BAD_LINK_ADVICE):
            if finding.status == Status.FAILED and links.avoids_peer_access():
                yield Finding(Status.WARNING, finding.subject, f"{finding.text} That is set already.")
            else:
                yield finding


def _examine_kernels(devices: tuple[int, ...], try_host_all_reduce: bool) -> Check[None]:
    references = yield from isolated("kernels", self_test.reference_outputs(), _ENGINE_TIMEOUT_SECONDS)
    if references is None:
        return
    # Test each card alone, then tensor parallelism. Without a card, tensor parallelism is tested on two CPU ranks.
    singles = [(card,) for card in dict.fromkeys(devices) if card != CPU]
    power_of_two = 2 ** (len(devices).bit_length() - 1)  # the test model splits only among 2, 4 or 8 ranks
    ranks = (CPU, CPU) if CPU in devices else devices[:power_of_two]
    runs = [(single, variant) for single in singles for variant in self_test.VARIANTS]
    for place, variant in runs + [(ranks, self_test.PLAIN)] * (len(ranks) > 1):
        check = self_test.check_kernels(place, references[variant.model], variant, try_host_all_reduce)
        yield from isolated("kernels", check, _ENGINE_TIMEOUT_SECONDS, _STUCK_CARD)


def _examine_speed(devices: tuple[int, ...]) -> Check[None]:
    rtx_3090s = {}
    for card in dict.fromkeys(devices):
        if loaded := (
            yield from isolated(f"power {card}", speed.check_speed(card), _ENGINE_TIMEOUT_SECONDS, _STUCK_CARD)
        ):
            rtx_3090s[card] = loaded
    if len(rtx_3090s) > 1:
        yield speed.judge_pair(dict(islice(rtx_3090s.items(), 2)))
