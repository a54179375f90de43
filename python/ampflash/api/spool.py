"""Holds a response's bytes until its client reads them: in memory up to 1 MiB, and beyond that in a temporary file."""

from collections import deque
from contextlib import suppress
from tempfile import SpooledTemporaryFile

from ampflash.api.errors import Refusal

MAX_UNSENT_BYTES = 2**31
_BYTES_IN_MEMORY = 2**20
_BLOCK_BYTES = 2**14


class Spool:
    """Storage shared by the Buffers of one response. Not thread-safe."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._end = self._unread = 0

    def store(self, block: bytearray) -> range:
        place = range(self._end, self._end + len(block))
        if place.stop > MAX_UNSENT_BYTES:
            raise Refusal(400, f"Over {MAX_UNSENT_BYTES / 2**30:g} GiB are unread. Stream the reply, and keep reading.")
        try:
            self._file.seek(place.start)
            self._file.write(block)
            self._file.flush()
        except OSError as error:
            raise Refusal(503, f"The unsent response does not fit in $TMPDIR: {error.strerror}.") from None
        self._end, self._unread = place.stop, self._unread + len(block)
        return place

    def take(self, place: range) -> bytes:
        self._file.seek(place.start)
        block = self._file.read(len(place))
        self._unread -= len(block)
        if not self._unread:
            self._end = 0
        return block

    def close(self) -> None:
        with suppress(OSError):  # closing flushes the file, which raises again if an earlier write failed
            self._file.close()


class Buffer:
    """A FIFO of bytes. It holds its newest block in memory, and stores the older ones in a Spool."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._blocks: deque[range] = deque()
        self._tail = bytearray()

    def __len__(self) -> int:
        return sum(map(len, self._blocks)) + len(self._tail)

    def write(self, data: bytes) -> None:
        """Appends `data`. A later `read` returns it in one piece, possibly joined with other writes.

        If the spool is full, empties this buffer and raises Refusal.
        """
        self._tail += data
        if len(self._tail) >= _BLOCK_BYTES:
            self._store_tail()

    def read(self) -> bytes:
        """Removes and returns the oldest block, or no bytes if the buffer is empty."""
        if self._blocks:
            return self._spool.take(self._blocks.popleft())
        tail, self._tail = self._tail, bytearray()
        return bytes(tail)

    def take_from(self, other: "Buffer") -> None:
        """Moves all of `other`, which must share this spool, to the end of this buffer without copying blocks."""
        if other._blocks:
            self._store_tail()
            self._blocks += other._blocks
            other._blocks.clear()
        self.write(other.read())

    def _store_tail(self) -> None:
        tail, self._tail = self._tail, bytearray()
        try:
            self._blocks += [self._spool.store(tail)] if tail else []
        except Refusal:
            self._blocks.clear()  # the failed write may have damaged the stored blocks
            raise
