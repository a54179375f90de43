"""Headers are read as the safetensors library reads them, and damaged ones are refused."""

import json
import math
from pathlib import Path

import pytest
from ampflash import StartupError
from ampflash.checkpoints.locate import open_model
from ampflash.checkpoints.safetensors import read_header
from harness import COMPRESSED, TARGET
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st


@pytest.mark.parametrize("folder", [TARGET, COMPRESSED], ids=lambda folder: folder.name)
def test_tensors_lie_where_safetensors_finds_them(folder):
    safetensors = pytest.importorskip("safetensors")
    files = {str(path): path.read_bytes() for path in folder.glob("*.safetensors")}
    reference = {name: entry for content in files.values() for name, entry in safetensors.deserialize(content)}
    tensors = open_model(str(folder)).tensors()
    assert {tensor.name for tensor in tensors} == set(reference)
    for tensor in tensors:
        entry = reference[tensor.name]
        assert (tensor.dtype, list(tensor.shape)) == (entry["dtype"], entry["shape"])
        assert files[tensor.path].startswith(entry["data"], tensor.offset)


HEADER = json.dumps({"a": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12]}}).encode()
WHOLE_FILE = len(HEADER).to_bytes(8, "little") + HEADER + bytes(12)


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    path = tmp_path / "model.safetensors"
    for length in range(len(WHOLE_FILE)):
        path.write_bytes(WHOLE_FILE[:length])
        with pytest.raises(StartupError, match=r"model\.safetensors is truncated"):
            read_header(path)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(place=st.integers(0, len(WHOLE_FILE) - 13), byte=st.sampled_from(b'\0\xff019-.,"[]{}e'))
def test_a_damaged_header_is_refused_or_stays_inside_the_file(tmp_path, place, byte):
    path = tmp_path / "model.safetensors"
    path.write_bytes(WHOLE_FILE[:place] + bytes([byte]) + WHOLE_FILE[place + 1 :])
    try:
        tensors = read_header(path)
    except StartupError as error:
        assert str(path) in str(error)
    else:
        assert all(t.offset + 2 * math.prod(t.shape) <= Path(t.path).stat().st_size for t in tensors)
