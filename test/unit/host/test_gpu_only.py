"""How the sim-gpu stage finds the statements that only a GPU reaches, and judges them."""

import ast
import re

import pytest

from simulated_gpu import gpu_only

SOURCE = """
def branches(platform, x):
    if platform.is_gpu and x:
        gpu(1)
    else:
        anywhere()
    if x.is_cuda or x:
        anywhere()
    torch.cuda.gpu(2)
    anywhere(torch.cuda.Event() if x else None)
    if not platform.is_gpu and x:
        return anywhere()
    anywhere()
    if x.device.type != "cuda" or x:
        return anywhere()
    gpu(3)

class Listed:
    def method(self):
        '''Not a statement.'''
        try:
            gpu(4)
        except OSError:
            gpu(5)
"""


def test_it_finds_listed_parts_branches_and_calls():
    found = gpu_only.statements_in(ast.parse(SOURCE), ("Listed",))
    lines = [SOURCE.splitlines()[number - 1] for number in sorted(found)]
    assert [re.search(r"\d|try|$", line)[0] for line in lines] == ["1", "2", "3", "try", "4", "5"]


@pytest.mark.parametrize(("share", "passes"), [(0.89, False), (0.91, True)])
def test_the_stage_needs_nine_in_ten_and_names_the_rest(tmp_path, capsys, share, passes):
    places = list(gpu_only.all_statements())
    (log := tmp_path / "log").write_text("\n".join(places[: int(share * len(places))]))
    assert (gpu_only.verdict(log) == 0) == passes
    output = capsys.readouterr().out
    assert f"{places[-1]}:" in output and f"{places[0]}:" not in output
