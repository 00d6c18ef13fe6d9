import base64
import re

from guard.core.estimate import Estimate
from guard.report import html, markdown, plots, terminal
from guard.report.document import Bullets, Code, Conclusion, Page, Section, Table

HOSTILE = "<img src=x> [red]a|b[/nope] [link](x) \x1b[2J \ud800 ``` $\\bad{$"
ESTIMATE = Estimate(value=0.75, low=0.5, high=1)
PAGE = Page(
    HOSTILE,
    [
        Section(
            HOSTILE,
            [
                HOSTILE,
                Table([HOSTILE, "self_report"], [[HOSTILE, ESTIMATE], ["b", None]], HOSTILE),
                Bullets([HOSTILE]),
                Conclusion(HOSTILE),
            ],
        ),
        Section("", [Code(HOSTILE)]),
    ],
    HOSTILE,
)


def test_text_stays_text_in_html(tmp_path):
    html.write_page(PAGE, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<img" not in page
    assert page.count("&lt;img src=x&gt;") == 11
    assert "0.750 [0.500, 1.000]" in page


def test_text_stays_text_in_the_terminal(capsys):
    terminal.show(PAGE)
    out = capsys.readouterr().out
    assert "\x1b" not in out
    assert out.count("[red]a|b[/nope]") == 10


def test_text_stays_text_in_markdown():
    prose, code = markdown.render(PAGE).split("\n\n``````\n")
    assert not re.search(r"(?<!\\)(<img|\]\(|`)", prose)
    assert {len(re.findall(r"(?<!\\)\|", row)) for row in re.findall(r"(?m)^\|.*", prose)} == {3}
    assert "| self_report |" in prose
    assert code.startswith("<img src=x>")


def test_plots_take_gaps_and_odd_names_and_are_part_of_the_page():
    figures = [
        plots.roc("roc", {HOSTILE: ([0, 1, 1], [0, 1, None]), "b": ([0, 1], [1, 0])}),
        plots.distributions("groups", {HOSTILE: {"same": [1, 1], "none": []}}),
        plots.lines("lines", {HOSTILE: {1: ESTIMATE, 10: None}, "b": {}}, "x", "y", 0.5, True),
        plots.intervals("forest", {"a": {HOSTILE: ESTIMATE}, "b": {"other": 0.2}}, "x", 0.5),
        plots.heat_map("map", [[ESTIMATE, None]], [HOSTILE], ["a", "b"], limits=(0, 1)),
    ]
    page = html.render(Page("Plots", [Section("", figures)]))
    sources = re.findall(r'src="data:image/png;base64,([^"]+)"', page)
    assert [base64.b64decode(source)[:4] for source in sources] == [b"\x89PNG"] * 5
    assert "http" not in re.sub(r'src="data:[^"]+"|http-equiv', "", page)
