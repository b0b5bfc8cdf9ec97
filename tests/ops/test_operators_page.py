import runpy
from pathlib import Path


def test_the_page_of_operators_is_up_to_date():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "operators.py"))
    assert tool["PAGE"].read_text(encoding="utf-8") == tool["page"](), "run python tools/operators.py"
