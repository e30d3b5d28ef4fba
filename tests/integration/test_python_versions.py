"""The runtime's unit tests pass on every supported Python version, with only the packages that they import."""

import os

import pytest

from local import install

RUNTIME_TESTS = ["tests/unit/runtime/handler/test_decorators.py", "tests/unit/runtime/model/test_values.py"]


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13", "3.14"])
def test_the_runtime_tests_pass_on_each_python_version(version, tmp_path):
    python = tmp_path / "bin" / "python"
    install.run_subprocess("uv", "venv", "--python", install.install_python(version), tmp_path)
    install.run_subprocess(
        *("uv", "pip", "install", "--python", python, "--constraints", install.PROJECT_ROOT / "requirements-dev.txt"),
        *("pytest", "pytest-timeout", "greenlet", "hypothesis", "pydantic"),
    )

    output = install.run_subprocess(
        *(python, "-m", "pytest", "-p", "no:cacheprovider", *RUNTIME_TESTS),
        cwd=install.PROJECT_ROOT,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(["lambda", "constructs_lib"])},
    )

    assert f"Python {version}." in output
    assert " passed" in output.splitlines()[-1]
