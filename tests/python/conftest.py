import json
import os
from pathlib import Path

import pytest
from hypothesis import settings

# Property tests draw the same examples on every run.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# pytest shows the values in a failed `assert` only in test modules, and in the helpers that are named here.
pytest.register_assert_rewrite(
    "draft_checks", "expert_models", "llama_cpp_tools", "miniature_cases", "random_models", "seeing_model"
)

DEFERRED_CPU = "AMPFLASH_TEST_DEFERRED_CPU"
DEFERRED_CPU_AT_START = os.environ.get(DEFERRED_CPU)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Runs the tests in engine/ on the deferred CPU back end, which imitates a GPU's asynchrony to expose races.

    This is a hook because it must run before the module-scoped fixtures that start engines.
    """
    if item.get_closest_marker("heavy") and "heavy" not in item.config.option.markexpr:
        pytest.skip("runs with -m heavy")
    os.environ[DEFERRED_CPU] = DEFERRED_CPU_AT_START or ("1" if item.path.parent.name == "engine" else "0")


@pytest.fixture(scope="session", autouse=True)
def own_autotune_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AMPFLASH_CACHE_ROOT", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def miniature():
    return Path(__file__).parents[1] / "miniature"


@pytest.fixture(scope="session")
def expected(miniature):
    """The cases of expected.json, by name."""
    return {case["name"]: case for case in json.loads((miniature / "expected.json").read_bytes())["cases"]}


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    """Runs a test on the CPU and on a card. AMPFLASH_TEST_NEEDS_CARD=1 makes a missing card a failure, not a skip."""
    if request.param == "cuda":
        from ampflash import _native

        give_up = pytest.fail if os.environ.get("AMPFLASH_TEST_NEEDS_CARD") == "1" else pytest.skip
        try:
            if not _native.cards():
                give_up("no CUDA card is visible")
        except _native.Error as error:
            give_up(str(error))
    return request.param
