import ast
from pathlib import Path

import tokendraw

KERNELS = Path(tokendraw.__file__).parent / "backends" / "cuda"


def test_a_stage_that_is_called_begins_and_ends_with_a_barrier():
    """Without them it races with its caller for shared memory, which only racecheck would show."""
    stages = [
        node
        for path in KERNELS.rglob("*.py")
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(node, ast.FunctionDef) and "noinline" in map(ast.unparse, node.decorator_list)
    ]
    assert stages
    for stage in stages:
        body = stage.body[bool(ast.get_docstring(stage)) :]
        if isinstance(body[-1], ast.Return):
            body.pop()
        ends = [ast.unparse(body[0]), ast.unparse(body[-1])]
        assert ends == ["tl.debug_barrier()"] * 2, stage.name
