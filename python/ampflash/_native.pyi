# Generated from src/bindings by scripts/write_stub.py. Do not edit.
from collections.abc import Sequence
import enum
from typing import Literal

import ampflash.specs


class Error(RuntimeError):
    pass

class InvalidRequest(Error):
    pass

class OutOfMemory(Error):
    pass

class SleepError(Error):
    pass

def oldest_capability() -> tuple[int, int]: ...

class Card:
    def __init__(self, name: str, compute_capability: tuple[int, int], total_bytes: int = 0) -> None: ...

    @property
    def name(self) -> str: ...

    @property
    def compute_capability(self) -> tuple[int, int]: ...

    @property
    def total_bytes(self) -> int: ...

    @property
    def multiprocessors(self) -> int: ...

    @property
    def peak_bytes_per_second(self) -> float: ...

class PeerCopy:
    @property
    def direct(self) -> bool:
        """Whether the driver granted peer access or copied through the host."""

    @property
    def seconds(self) -> float: ...

    @property
    def arrived(self) -> bytes: ...

def driver_cuda_version() -> int:
    """1000 * major + 10 * minor; 0: no driver."""

def cards() -> list[Card]:
    """The visible CUDA cards. Raises Error when there is no usable driver."""

def check_cards(ordinals: Sequence[int], visible: Sequence[Card]) -> None: ...

def pci_address(card: int) -> str: ...

def free_bytes(card: int) -> int: ...

def copy_between_cards(source: int, destination: int, data: bytes) -> PeerCopy:
    """May hang on a broken link. Leaves peer access on."""

class MemoryPlan:
    """Bytes are for each rank."""

    @property
    def budget_bytes(self) -> int: ...

    @property
    def weight_bytes(self) -> int: ...

    @property
    def activation_bytes(self) -> int: ...

    @property
    def cache_bytes(self) -> int: ...

    @property
    def host_weight_bytes(self) -> int:
        """The vision tower, if kept in host memory."""

    @property
    def max_chunk(self) -> int:
        """Tokens in a prefill chunk."""

    @property
    def cache_tokens(self) -> int:
        """The longest sequence that the cache could hold."""

    @property
    def max_model_len(self) -> int: ...

    @property
    def max_running(self) -> int: ...

    @property
    def concurrency(self) -> float:
        """Sequences of max_model_len that fit at once."""

    @property
    def short_concurrency(self) -> int:
        """How many very short sequences fit at once."""

    @property
    def state_bytes(self) -> int:
        """One sequence's recurrent state; 0 if the model has none."""

    def round_bytes(self, context: int) -> int:
        """Bytes that one sequence's round reads."""

class SleepReport:
    """Bytes are for all ranks together."""

    @property
    def level(self) -> int: ...

    @property
    def freed_bytes(self) -> int: ...

    @property
    def host_bytes(self) -> int: ...

    @property
    def evicted_bytes(self) -> int:
        """Of cached prefixes, for which the host had no room."""

class Probe:
    @property
    def embedding_scale(self) -> float: ...

    @property
    def acceptance_length(self) -> float: ...

class DiskStats:
    @property
    def busy(self) -> bool:
        """Files are being written."""

    @property
    def used_bytes(self) -> int:
        """Includes other models' files in the same folder."""

    @property
    def read_bytes(self) -> int: ...

    @property
    def written_bytes(self) -> int: ...

    @property
    def loaded_tokens(self) -> int:
        """Prompt tokens read from disk instead of being prefilled."""

    @property
    def problem(self) -> bytes:
        """
        The latest failure, if any. It may hold a path, and so need not be UTF-8.
        """

class Stats:
    @property
    def disk(self) -> DiskStats: ...

    @property
    def busy(self) -> bool:
        """True also while a finished request's last queued round runs."""

    @property
    def running(self) -> int: ...

    @property
    def waiting(self) -> int: ...

    @property
    def cache_usage(self) -> float: ...

    @property
    def preemptions(self) -> int: ...

    @property
    def prefill_tokens(self) -> int: ...

    @property
    def prefill_seconds(self) -> float: ...

    @property
    def rounds(self) -> int: ...

    @property
    def rounds_ahead(self) -> int:
        """Rounds queued before the previous round's tokens were read."""

    @property
    def refused_tokens(self) -> int:
        """Tokens sampled again because a grammar refused them."""

    @property
    def round_seconds(self) -> float: ...

    @property
    def distinct_experts(self) -> float:
        """The mean number of experts that a layer read, summed over rounds."""

class Token:
    @property
    def id(self) -> int: ...

    @property
    def logprob(self) -> float:
        """Before temperature and masks."""

    @property
    def top(self) -> list[tuple[int, float]]:
        """(id, logprob) pairs, best first."""

    @property
    def rank(self) -> int:
        """Of a prompt's token: how many tokens were at least as likely."""

class Draft:
    @property
    def id(self) -> int: ...

    @property
    def top(self) -> list[tuple[int, float]]:
        """(id, logit) pairs, best first; empty for n-gram drafts."""

class Event:
    """What one step gave one request."""

    @property
    def request_id(self) -> int: ...

    @property
    def prompt_logprobs(self) -> list[Token]:
        """The prompt's next tokens, if they were asked for."""

    @property
    def tokens(self) -> list[Token]:
        """Includes any stop token. The first `accepted` of them were drafts."""

    @property
    def drafted(self) -> int: ...

    @property
    def accepted(self) -> int: ...

    @property
    def drafts(self) -> list[Draft]:
        """Filled only with Request.trace_drafts."""

    @property
    def error(self) -> str: ...

    @property
    def internal(self) -> bool:
        """The error is the server's fault, not the request's."""

    @property
    def cached_tokens(self) -> int:
        """Prompt tokens found in the prefix cache."""

    @property
    def prefilled(self) -> int:
        """After a prefill step: the tokens read so far, cached ones included."""

    @property
    def prefill_seconds(self) -> float:
        """From the start of the request's prefill to its latest step's end."""

    @property
    def finish(self) -> Literal['stop', 'length', 'error'] | None: ...

def plan(spec: ampflash.specs.EngineSpec, card_bytes: int = 0) -> MemoryPlan:
    """
    Makes the checks and the memory plan that Engine would make, but loads nothing.
    """

def start_progress() -> tuple[int, int, int]:
    """
    For the engine that started last: (weight bytes loaded, weight bytes in all, autotuning measurements done).
    """

class Engine:
    """Thread-safe. Every call that can wait releases the GIL."""

    def __init__(self, spec: ampflash.specs.EngineSpec) -> None: ...

    @property
    def plan(self) -> MemoryPlan: ...

    @property
    def measurements(self) -> dict[str, float]: ...

    @property
    def shortcuts(self) -> tuple[str | None, str | None]: ...

    @property
    def sums_through_host(self) -> bool: ...

    @property
    def probes(self) -> list[Probe]:
        """The chosen embedding scale comes first."""

    def submit(self, request: ampflash.specs.Request) -> None: ...

    def cancel(self, request_id: int) -> None:
        """The request gets no final event."""

    def drain(self, timeout_seconds: float) -> list[Event]: ...

    def forget_prefixes(self) -> None: ...

    def sleep(self, level: int, host_bytes: int) -> SleepReport:
        """`host_bytes` is the most host memory to take."""

    def wake_up(self) -> None: ...

    def stats(self) -> Stats: ...

    def close(self) -> None: ...

class CacheCodec(enum.Enum):
    HALF = 0

    INT8 = 1

    FP8 = 2

class SpanRule(enum.Enum):
    INSIDE_WINDOW = 0

    BEYOND_WINDOW = 1

    ONLY = 2

class PagedCache:
    def __init__(self, arg0: Sequence[int], arg1: Sequence[int], arg2: Sequence[int], arg3: Sequence[int], arg4: int, arg5: CacheCodec, arg6: bool, /) -> None: ...

class Sequences:
    def __init__(self, arg0: int, arg1: int, arg2: int, arg3: int, arg4: int, /) -> None: ...

def attention_workspace_bytes(arg: int, /) -> int: ...

def attention(q: Sequence[int], out: Sequence[int], log_sum_exp: int, is_bf16: bool, heads_and_dim: Sequence[int], cache: PagedCache, table: Sequence[int], sequences: Sequences, scale: float, soft_cap: float, window: tuple[int, int], spans: int, span_rule: SpanRule, ancestors: int, row_invariant: bool, shortcuts: tuple[bool, bool], key_splits: int, queue: tuple[int, int] | None, workspace: tuple[int, int], threads: int) -> None: ...

def write_attention_cache(k: Sequence[int], v: Sequence[int], slots: int, is_bf16: bool, shape: Sequence[int], cache: PagedCache, queue: tuple[int, int] | None) -> None: ...

class Grammar:
    def mask(self, vocab_size: int) -> bytes: ...

    def allows(self, token: int) -> bool: ...

    def advance(self, token: int) -> None: ...

    def retreat(self) -> None: ...

class Matcher(Grammar):
    pass

class Vocabulary:
    def __init__(self, library: str, tokens: Sequence[bytes], stop_tokens: Sequence[int]) -> None: ...

    def compile(self, lark: str) -> Matcher: ...

def read_grammar(spec: object) -> Grammar: ...

def ngram_chance(matched: int) -> float:
    """How likely a tree takes a lookup's next token to be."""

class PromptLookup:
    """The engine's lookup without a model, for benchmarks."""

    def __init__(self, min_match: int, max_match: int, token_texts: Sequence[bytes], keeps_requests: bool) -> None: ...

    def start(self, prompt: Sequence[int]) -> None:
        """Ends the last request, and starts another."""

    def extend(self, tokens: Sequence[int]) -> None:
        """Adds to the reply."""

    def read(self) -> bool:
        """Indexes as much as one step does. Returns whether that was all."""

    def draft(self) -> tuple[int, list[int]]:
        """The length of the match, and the tokens that followed it."""

    def clear(self) -> None:
        """Forgets every request."""
