"""The two ends of the supported versions. Each builds Stretto from its sources in another way."""

import os
import shutil

import pytest

import environments
import installed_commands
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
    "generation/test_media.py",
    "generation/test_metadata.py",
    "loading",
    "platforms/test_streams.py",
    "cli/test_generate.py",
    "attention/for_transformers/test_interface.py",
    "attention/override/test_pipelines.py",
    "ep/moe/test_parallelize.py",
]


def find_python(variable, name):
    found = shutil.which(os.environ.get(variable, name))
    assert found, f"needs {name}; put it on PATH, or name it in {variable}"
    return found


def install_and_check(environment, url, *constraints):
    """uv brings PyTorch, for speed. pip builds Stretto and brings the rest, as it does for a user."""
    environment.add("torch", *constraints)
    environment.run("pip", "install", *constraints, f"stretto[serve] @ {url}")
    environment.run_main_job()
    installed_commands.prepare(environment)
    installed_commands.check_generate(environment)
    installed_commands.check_serve(environment)

    environment.add("pytest", "hypothesis", "torchao", *constraints)
    tests = [ROOT / "tests/python" / name for name in TESTS]
    print(environment.run("pytest", "-q", "-p", "no:cacheprovider", *tests).splitlines()[-1])


def test_the_source_distribution_works_with_the_oldest_versions(distribution, tmp_path):
    with environments.fresh(tmp_path, find_python("OLDEST_PYTHON", "python3.10")) as environment:
        install_and_check(environment, distribution("*.tar.gz").as_uri(), "--constraint", HERE / "oldest.txt")


def test_a_git_url_works_with_the_newest_python_and_whatever_pip_chooses(tmp_path):
    with environments.fresh(tmp_path, find_python("NEWEST_PYTHON", "python3.14")) as environment:
        install_and_check(environment, f"git+{ROOT.as_uri()}")
