import gc
import importlib.metadata
import os
import tempfile

# Compiling, not running, is what these tests spend their time on.
_FLAGS = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it lacks.
    _FLAGS += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", _FLAGS)
gc.set_threshold(100_000, 20, 100)
os.environ["CLJAX_OFFLINE"] = "1"
os.environ.pop("CLJAX_MIRROR", None)
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"  # A GPU would round to 10 bits.
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
_CACHE = tempfile.TemporaryDirectory()
os.environ["XDG_CACHE_HOME"] = _CACHE.name
# Workers and child processes inherit this, and so share what is compiled.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.join(_CACHE.name, "compiled"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
os.environ.setdefault("MPLCONFIGDIR", os.path.join(tempfile.gettempdir(), "cljax-matplotlib"))

import hypothesis  # noqa: E402
import pytest  # noqa: E402

hypothesis.settings.register_profile("quick", deadline=None, derandomize=True, max_examples=25)
hypothesis.settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "data_dir" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def data_dir():
    if not os.environ.get("CLJAX_DATA"):
        pytest.skip("set CLJAX_DATA to run the tests on real data")
    return os.environ["CLJAX_DATA"]


@pytest.fixture
def with_hub(monkeypatch):
    """Lets child processes fetch real checkpoints, into the user's own Hub cache."""
    monkeypatch.delenv("CLJAX_OFFLINE")
    monkeypatch.setenv(
        "HF_HOME", os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    )
