"""The third-party example. Its own tests are in examples/hookloop-lookahead/tests."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import hookloop
import hookloop_lookahead
from hookloop.testing import check_plugin
from hookloop_lookahead import Lookahead

SOURCE = Path(hookloop_lookahead.__file__).read_text()
TUTORIAL = (Path(__file__).parents[2] / "docs" / "writing-plugins.md").read_text()
STEPS = re.findall(r"```py\n(.*?)```", TUTORIAL, re.DOTALL)


def test_the_tutorials_steps_add_up_to_the_package():
    assert "\n".join(STEPS) == SOURCE


@pytest.mark.slow
def test_before_the_tutorials_last_step_the_kit_says_what_the_page_shows():
    namespace = {"__name__": __name__}
    exec("\n".join(STEPS[:-1]), namespace)
    with pytest.raises(AssertionError) as caught:
        check_plugin(namespace["Lookahead"])
    _, report = str(caught.value).split("\n", 1)
    assert f"```text\n{report}\n```" in TUTORIAL


@pytest.mark.slow
def test_the_packages_own_tests_pass():
    tests = Path(__file__).parents[2] / "examples" / "hookloop-lookahead" / "tests"
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", tests], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_it_uses_only_public_names():
    for node in ast.walk(ast.parse(SOURCE)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("hookloop"):
            assert node.module == "hookloop" and {alias.name for alias in node.names} <= set(hookloop.__all__)
        assert not (isinstance(node, ast.Attribute) and node.attr.startswith("_"))


@pytest.mark.slow
def test_it_conforms_on_two_ranks_and_beside_bf16():
    check_plugin(Lookahead(every=2), beside=["bf16"], ranks=True)
