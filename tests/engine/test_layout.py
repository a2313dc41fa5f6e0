"""Rules about the engine's source that import-linter cannot express."""

import ast

from tests.support.driving import ROOT

DEVICES = {"tpu", "cuda", "cpu"}


def device_tests(source):
    """The lines that compare anything with the name of a device, or ask a tensor whether it is on one."""
    for node in ast.walk(ast.parse(source)):
        compared = [part.value for part in ast.walk(node) if isinstance(part, ast.Constant)]
        if isinstance(node, ast.Compare | ast.MatchValue) and DEVICES.intersection(compared):
            yield node.lineno
        if isinstance(node, ast.Attribute) and node.attr in ("is_cuda", "is_cpu"):
            yield node.lineno


def test_only_the_backends_ask_which_device_they_are_on():
    found = {file.relative_to(ROOT) for file in ROOT.glob("engine/**/*.py") if any(device_tests(file.read_text()))}
    assert found
    assert [file for file in found if file.parts[1] != "backends"] == []
