"""The report as text, HTML and a picture."""

import sys
from html.parser import HTMLParser

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import image

from jax_scalify.ops import report

SCOPE = "<script>alert(1)</script> & $\\frac$"


@pytest.fixture(scope="module")
def found():
    def fun(x):
        for _ in range(20):
            x = -x
        with jax.named_scope(SCOPE):
            return (x * x).astype(jnp.float16)

    return report(fun)(np.geomspace(1e-5, 1e3, 100, dtype=np.float32))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_the_table_is_short_and_worst_first(found):
    lines = str(found).splitlines()
    assert len(lines) < 20 < len(found.rows) < len(found.table(None).splitlines())
    assert lines[2].startswith("convert_element_type") and f"{found.first.overflow:.1%}" in lines[2]
    with pytest.raises(ValueError, match="number of rows"):
        found.table(-1)


def test_scope_names_stay_text_in_html(found):
    page = Page(found._repr_html_())
    assert "script" not in page.tags and SCOPE in page.texts
    assert page.tags.count("svg") == page.tags.count("tr") - 1 == 12


def test_save_by_suffix(found, tmp_path):
    for name in ("r.txt", "r.html", "r.png"):
        found.save(tmp_path / name)
    assert (tmp_path / "r.txt").read_text() == found.table(None) + "\n"
    assert Page((tmp_path / "r.html").read_text()).tags.count("svg") == len(found.rows)
    pixels = np.round(image.imread(tmp_path / "r.png")[..., :3] * 255)
    assert (pixels == (0xD5, 0x5E, 0)).all(-1).any() and (pixels == (0, 0x72, 0xB2)).all(-1).any()


def test_the_picture_shows_the_formats_range(found):
    (axes,) = found.figure(1).axes
    subnormal, normal, *bars = axes.patches
    assert (subnormal.get_x(), normal.get_x()) == (-24, -14)
    assert normal.get_x() + normal.get_width() == pytest.approx(np.log2(65504))
    assert {bar.get_x() for bar in bars} == set(found.first.histogram)


@pytest.mark.parametrize(("name", "problem"), [("r.docx", "must end in"), ("no/r.txt", "not exist"), ("", "directory")])
def test_a_bad_path_is_refused(found, tmp_path, name, problem):
    with pytest.raises(ValueError, match=problem):
        found.save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_only_pictures_need_matplotlib(found, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    found.save(tmp_path / "r.html")
    with pytest.raises(ImportError, match="pip install matplotlib"):
        found.save(tmp_path / "r.png")
