"""Writes the mmproj files in towers/: tiny random vision towers, converted by llama.cpp's own converter.

    AMPFLASH_TEST_LLAMA_CPP=CHECKOUT python tests/gguf/make_towers.py

They were made with the llama.cpp inside llama-cpp-python 0.3.38.
"""

import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "python/engine"))

import llama_cpp_tools as tools  # noqa: E402
import transformers  # noqa: E402
from gguf_towers import TOWERS, save_original, tower_file  # noqa: E402


def job(name, scratch):
    folder = save_original(name, scratch / name)
    if name.startswith("gemma"):  # the converter needs a processor config
        transformers.Gemma4ImageProcessorPil().save_pretrained(folder)
    return folder, tower_file(name), None, "--mmproj", "--outtype", TOWERS[name]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        tools.convert(*(job(name, Path(temporary)) for name in TOWERS))
