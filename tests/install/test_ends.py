"""The two ends of the supported versions. Each builds Stretto from its sources in another way."""

import os
import shutil

import pytest

import environments
from environments import HERE, ROOT

pytestmark = pytest.mark.slow

# The tests that meet PyTorch's, diffusers' and transformers' changing insides.
TESTS = [
    "test_api.py",
    "test_ops.py",
    "base",
    "capture",
    "dynamo",
    "integrations",
    "attention/for_transformers/test_interface.py",
    "attention/override/test_pipelines.py",
    "ep/moe/test_parallelize.py",
]


@pytest.mark.parametrize(
    ("end", "python", "source"), [("oldest", "python3.10", "sdist"), ("newest", "python3.14", "git")]
)
def test_an_end_installs_and_passes(end, python, source, distribution, tmp_path):
    variable = f"{end.upper()}_PYTHON"
    found = shutil.which(os.environ.get(variable, python))
    assert found, f"needs {python}; put it on PATH, or name it in {variable}"
    versions = HERE / f"{end}.txt"
    url = distribution("*.tar.gz").as_uri() if source == "sdist" else f"git+{ROOT.as_uri()}"

    with environments.fresh(tmp_path, found) as environment:
        environment.add("--requirement", versions, "pytest")
        environment.run("pip", "install", "--constraint", versions, f"stretto[diffusers] @ {url}")
        environment.run_main_job()
        tests = [ROOT / "tests/python" / name for name in TESTS]
        print(environment.run("pytest", "-q", "-p", "no:cacheprovider", *tests).splitlines()[-1])
