"""An attention back end for vLLM, selected with `--attention-backend CUSTOM`."""


def register() -> None:
    """Registers the back end, without importing it yet. vLLM calls this in each of its processes."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    register_backend(AttentionBackendEnum.CUSTOM, "ampflash.vllm_plugin.backend.AmpflashBackend")
