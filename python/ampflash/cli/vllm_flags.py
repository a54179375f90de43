"""The flags of `vllm serve` 0.36, and some of earlier releases, that ampflash has no option for.

A flag is inert (accepted and ignored) if it only tunes a part of vLLM that ampflash lacks, or a feature that another
flag must turn on. It is refused if ignoring it would mislead. A name may be followed by a slash and its short form.
"""

from typing import NamedTuple


def _names(text: str) -> list[str]:
    return text.split()


# These take no value, and also come as --no-NAME.
INERT_SWITCHES = _names("""
    enable-auto-tool-choice enable-chunked-prefill enable-prompt-tokens-details enable-mamba-shared-prefix-checkpoint
    enable-scale-out exclude-tools-when-tool-choice-none interleave-mm-strings trust-remote-code

    async-scheduling disable-chunked-mm-input disable-hybrid-kv-cache-manager enable-extensible-kv-cache
    enable-prefill-hold kv-sharing-fast-prefill long-prefill-token-threshold-adaptive scheduler-reserve-full-isl
    swa-bounded-replay use-replayssm enable-mamba-cache-stochastic-rounding calculate-kv-scales

    allow-deprecated-quantization disable-cascade-attn enable-cumem-allocator enable-flash-late-interaction
    enable-flashinfer-autotune fail-on-environ-validation monokernel release-weight-page-cache shuffle-safetensors-files
    use-fp64-gumbel use-tqdm-on-load skip-mm-profiling mm-device-do-normalize mm-encoder-fp8-scale-save-every-wrap

    dcp-q-replicate disable-nccl-for-dp-synchronization enable-batch-sharded-sampling enable-dbo enable-ep-weight-filter
    enable-eplb enable-expert-parallel/-ep enable-hc-sp enable-shm-tensor-arena numa-bind ray-workers-use-nsight

    enable-lora-embedding-modules enable-mixed-moe-lora-format enable-moe-shared-loras enable-tower-connector-lora
    fully-sharded-loras specialize-active-lora enable-nccl-comm-suspend sleep-mode-offload-cudagraph

    aggregate-engine-logging cudagraph-metrics disable-log-requests enable-layerwise-nvtx-tracing enable-log-deltas
    enable-log-outputs enable-log-requests enable-logging-iteration-details enable-mfu-metrics jit-monitor-verbose
    kv-cache-metrics log-error-stack cohere-is-reasoning-model disable-fastapi-docs enable-offline-docs
""")
INERT_VALUES = _names("""
    anthropic-disabled-thinking-effort chat-template-content-format max-logprobs max-tokenize-tokens reasoning-config
    sse-keep-alive-interval stream-interval structured-outputs-config tokenizer-mode

    async-scheduling-depth block-size cache-aware-admission-threshold cache-aware-admission-window encoder-cache-size
    kv-offloading-backend long-prefill-token-threshold mamba-block-size mamba-cache-dtype mamba-cache-mode
    mamba-cache-philox-rounds mamba-ssm-cache-dtype max-async-kv-loads-per-step max-long-partial-prefills
    max-num-inflight-kv-loads max-num-partial-prefills max-num-scheduled-tokens prefill-hold-max-wait
    prefill-hold-ttft-weight prefill-schedule-interval prefix-cache-retention-interval prefix-caching-hash-algo
    prefix-match-unit replayssm-buffer-len watermark

    additional-config attention-config/-ac compilation-config/-cc engram-config gdn-prefill-backend ir-op-priority
    kda-decode-backend kda-prefill-backend kernel-config linear-backend mamba-backend mamba-prefill-backend
    mamba-ssu-algorithm max-cudagraph-capture-size model-impl moe-backend optimization-level/-O performance-mode
    sparse-indexer-topk-backend

    code-revision max-parallel-loading-workers model-loader-extra-config model-share-config offload-backend
    offload-num-in-group offload-prefetch-step pooler-config pt-load-map-location safetensors-load-strategy
    safetensors-prefetch-block-size safetensors-prefetch-num-threads sleep-mode-backend

    ec-manager-config media-io-kwargs mm-encoder-attn-backend mm-encoder-attn-dtype mm-encoder-fp8-scale-path
    mm-encoder-fp8-scale-save-margin mm-encoder-fp8-scale-save-path mm-encoder-tp-mode mm-hasher-algorithm
    mm-ipc-gpu-memory-gb mm-processor-cache-gb mm-processor-cache-type mm-processor-device mm-shm-cache-buffer-name
    mm-shm-cache-max-object-size-mb mm-tensor-ipc video-pruning-method video-pruning-rate

    all2all-backend all2all-timeout-seconds cp-kv-cache-interleave-size cpu-distributed-timeout-seconds
    data-parallel-address/-dpa data-parallel-backend/-dpb data-parallel-coordinator-startup-timeout-seconds
    data-parallel-rank/-dpn data-parallel-rpc-port/-dpp data-parallel-size-local/-dpl data-parallel-start-rank/-dpr
    data-parallel-supervisor-port dbo-decode-token-threshold dbo-prefill-token-threshold dbo-schedule dcp-comm-backend
    dcp-kv-cache-interleave-size distributed-executor-backend distributed-timeout-seconds
    dp-supervisor-probe-failure-threshold dp-supervisor-probe-interval-s dp-supervisor-probe-timeout-s dp-sync-interval
    elastic-ep-max-dp-size eplb-config expert-placement-strategy fault-tolerance-config
    headless-client-handshake-address master-addr master-port node-rank/-r pp-microbatch-min-tokens ubatch-size

    lora-dtype lora-split-k-reduction max-cpu-loras max-expert-lora-rank max-lora-cls-labels max-lora-rank max-loras

    api-server-count/-asc cohere-format custom-histogram-buckets endpoint-plugin-stop-timeout fingerprint-mode
    fingerprint-value h11-max-header-count h11-max-incomplete-event-size jit-monitor-mode kv-cache-metrics-sample
    log-config-file logging-config max-log-len renderer-num-workers show-hidden-metrics-for-version uvicorn-log-level
    watchdog-config
""")
# These take one value or more.
INERT_LISTS = _names("""
    collect-detailed-traces cpu-offload-params cudagraph-capture-sizes ignore-patterns lora-target-modules
    numa-bind-cpus numa-bind-nodes offload-params sleep-preserve-parameter-names
""")
# For inert flags that a user may expect to matter: what ampflash does regardless. The log shows it beside the flag.
WHY_INERT = {
    "enable-auto-tool-choice": "always on",
    "enable-chunked-prefill": "always on",
    "exclude-tools-when-tool-choice-none": "always, unless the history has a call",
    "mamba-cache-dtype": "the recurrent state is float32",
    "mamba-ssm-cache-dtype": "the recurrent state is float32",
    "max-logprobs": "always 20",
    "reasoning-config": "a thinking budget ends with the model's own closing token",
    "structured-outputs-config": "always llguidance, after the reasoning",
}


class Refused(NamedTuple):
    """Flags that are refused with the same advice, in three lists: those that take one value, none, or several.

    An entry `NAME=A,B` is accepted with the value A or B, since those ask for nothing that ampflash lacks.
    """

    advice: str
    values: str = ""
    switches: str = ""
    lists: str = ""


REFUSED = (
    Refused(
        "Use --tensor-parallel-size instead.",
        "pipeline-parallel-size/-pp=1 decode-context-parallel-size/-dcp=1 prefill-context-parallel-size/-pcp=1",
    ),
    Refused(
        "Start one server for each card or machine, behind a router.",
        "data-parallel-size/-dp=1 nnodes/-n=1",
        "data-parallel-external-lb/-dpe data-parallel-hybrid-lb/-dph data-parallel-multi-port-external-lb/-dpm "
        "enable-elastic-ep enable-fault-tolerance headless",
    ),
    Refused("Use an int4 checkpoint, or more cards.", "cpu-offload-gb=0 offload-group-size=0 quantization-config"),
    Refused(
        "Merge the adapter into the model, and serve that.", "default-mm-loras", "enable-lora", lists="lora-modules"
    ),
    Refused("Set the cache's size with --kv-cache-memory-bytes.", "num-gpu-blocks-override"),
    Refused(
        "Leave it out. Prefixes are cached on the card, in host memory (--swap-space) and on disk (--disk-cache).",
        "ec-events-config ec-transfer-config kv-events-config kv-transfer-config",
    ),
    Refused("Limit the queue with --max-num-queued-reqs.", "max-num-queued-tokens"),
    Refused("Leave it out. Requests start in order of arrival, short prompts first.", "scheduling-policy=fcfs"),
    Refused("Leave it out. To shorten the context, pass --max-model-len.", switches="disable-sliding-window"),
    Refused("Change the config with --hf-overrides.", "config-format=auto,hf hf-config-path"),
    Refused("Download that revision, and name its folder with --tokenizer.", "tokenizer-revision"),
    Refused("Leave it out. /v1/completions takes token ids anyway.", switches="skip-tokenizer-init tokens-only"),
    Refused("""Pass --override-generation-config '{"suppress_tokens": [...]}'.""", lists="masked-token-ids"),
    Refused("Leave it out. Logprobs come from the model's own distribution.", "logprobs-mode=raw_logprobs"),
    Refused("Leave it out. An effort that the template lacks becomes the nearest one.", "reasoning-effort-map"),
    Refused("Mark the tools `strict` in the request.", "tool-strict-level=auto"),
    Refused("Pass the template as --chat-template.", "response-role=assistant", "trust-request-chat-template"),
    Refused("Pass the settings as --mm-processor-kwargs.", switches="trust-request-mm-kwargs"),
    Refused("Send the images as data URLs.", "allowed-local-media-path"),
    Refused("To free the card, pass --enable-sleep-mode and call /sleep.", switches="checkpoint-prepare-on-startup"),
    Refused("Clients can use HTTP on --host and --port.", "grpc-port uds", "grpc"),
    Refused("Put a proxy in front of the server for that.", "middleware", "enable-request-id-headers"),
    Refused(
        "Read /metrics, or the `timings` of a response.",
        "otlp-traces-endpoint per-request-spec-decode-metrics=none profiler-config",
        "enable-per-request-metrics enable-server-load-tracking",
    ),
    Refused(
        "ampflash runs no plug-ins. Leave it out, or use vLLM.",
        "io-processor-plugin model-class-overrides reasoning-parser-plugin scheduler-cls tool-parser-plugin "
        "tool-server worker-cls=auto worker-extension-cls",
        lists="logits-processors",
    ),
    Refused(
        "ampflash only turns text and images into text. Leave it out, or use vLLM.",
        "aux-output-config convert=auto,none diffusion-config/-dc mm-tensor-refs-config runner=auto,generate "
        "watermark-config weight-transfer-config",
        "enable-mm-embeds enable-prompt-embeds enable-prompt-token-ids enable-return-routed-experts "
        "enable-tokenizer-info-endpoint enable-trace-replay mm-encoder-only return-sampling-mask",
    ),
)
