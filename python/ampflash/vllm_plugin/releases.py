"""The releases of vLLM that the back end was checked against."""

import logging

_CHECKED = ("0.35", "0.36")

logger = logging.getLogger("vllm.ampflash")  # named "vllm.*", as vLLM sets up output only for such loggers


def warn_if_unchecked(version: str) -> None:
    """Warns about a release of vLLM that was not checked.

    vLLM changes how it describes masks between releases, and a missed change silently gives wrong output.
    """
    if ".".join(version.split(".")[:2]) not in _CHECKED or "dev" in version:
        logger.warning(
            "ampflash's attention back end was checked against vLLM %s, and this is %s. Answers may be wrong, above "
            "all about images: compare some with those of --attention-backend TRITON_ATTN.",
            " and ".join(_CHECKED),
            version,
        )
