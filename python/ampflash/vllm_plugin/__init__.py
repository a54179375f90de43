"""An attention back end for vLLM, selected with `--attention-backend CUSTOM`."""


def register() -> None:
    """vLLM calls this in each of its processes. The back end itself is imported only if it is selected."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    register_backend(AttentionBackendEnum.CUSTOM, "ampflash.vllm_plugin.backend.AmpflashBackend")
