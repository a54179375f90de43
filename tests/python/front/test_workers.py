"""The threads that prepare requests, and the buffers that hold responses."""

import asyncio
import tempfile
import threading
from contextlib import closing
from queue import SimpleQueue

import pytest
from ampflash.api.errors import Refusal
from ampflash.api.sending import ClientLeft, while_connected
from ampflash.api.spool import Buffer, Spool
from ampflash.api.workers import Workers
from ampflash.chat.tokenizer import Tokenizer
from ampflash.checkpoints.locate import open_model
from harness import TARGET, eventually
from hypothesis import given
from hypothesis import strategies as st


def test_when_clients_leave_waiting_work_is_dropped_and_running_work_is_undone():
    workers, gate, begun, undone = Workers(), threading.Event(), SimpleQueue(), SimpleQueue()

    async def request(number, leaving):
        async def receive():
            await leaving.wait()
            return {"type": "http.disconnect"}

        def work():
            begun.put(number)
            gate.wait(60)
            return number

        with pytest.raises(ClientLeft):
            await while_connected(receive, workers.run("text", 0, work, undo=undone.put))

    async def scene():
        leaving = asyncio.Event()
        requests = asyncio.gather(*(request(number, leaving) for number in range(6)))
        assert {await asyncio.to_thread(begun.get, timeout=60) for _ in range(2)} == {0, 1}
        leaving.set()
        await requests
        gate.set()
        assert await workers.run("text", 0, lambda: "next") == "next"

    asyncio.run(scene())
    assert {undone.get(timeout=60) for _ in range(2)} == {0, 1}
    assert begun.empty()


BUFFERS = st.integers(0, 2)
SIZES = st.sampled_from([0, 1, 2**14 - 1, 2**14, 9000, 700_000])


@given(st.lists(st.tuples(st.sampled_from(["write", "write", "read", "take"]), BUFFERS, SIZES), max_size=30))
def test_buffers_that_share_a_spool_are_queues_of_bytes(steps):
    with closing(Spool()) as spool:
        buffers, expected = [Buffer(spool) for _ in range(3)], [b""] * 3
        for number, (action, index, size) in enumerate(steps):
            if action == "write":
                buffers[index].write(data := bytes([number]) * size)
                expected[index] += data
            elif action == "take":
                buffers[index].take_from(buffers[index - 1])
                expected[index], expected[index - 1] = expected[index] + expected[index - 1], b""
            else:
                block = buffers[index].read()
                assert expected[index].startswith(block)
                expected[index] = expected[index][len(block) :]
            assert list(map(len, buffers)) == list(map(len, expected))
        assert [b"".join(iter(buffer.read, b"")) for buffer in buffers] == expected


def test_only_a_large_response_needs_a_temporary_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with closing(Spool()) as spool:
        buffer = Buffer(spool)
        buffer.write(bytes(2**20))
        with pytest.raises(Refusal, match="TMPDIR"):
            buffer.write(bytes(2**20))


def test_tokenizing_stops_once_its_client_has_left():
    tokenizer, begun, left, chunks = (
        Tokenizer(open_model(str(TARGET)), needs_bos=True),
        threading.Event(),
        threading.Event(),
        [],
    )

    def work():
        for chunk in tokenizer.chunks(["word " * 100_000]):
            chunks.append(chunk)
            begun.set()
            left.wait(30)

    async def leave(workers):
        request = asyncio.create_task(workers.run("text", 1, work))
        await asyncio.to_thread(begun.wait, 30)
        request.cancel()
        await asyncio.wait([request])
        left.set()

    asyncio.run(leave(workers := Workers()))
    eventually(lambda: not workers.busy)
    assert len(chunks) == 1
