"""`explain` reports what was compiled, what was not and why; as text, a page and a command."""

import html.parser
import os
import re
import shutil
import subprocess
import sys
import zlib

import numpy as np
import pytest
from scripts import run_python

import framefuse
from framefuse.__main__ import main

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


def mixed(x):
    y = np.exp(x - x.max(axis=1, keepdims=True))
    y = y / y.sum(axis=1, keepdims=True)
    y = np.sort(y)
    checksum = zlib.crc32(y), "</td><script>alert(1)</script>"
    return y * 2, checksum


class Tags(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.found = []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


def colours_by_line(page):
    return {int(line): colour for colour, line in re.findall(r'<tr class="(\w+)"><td>(\d+)', page)}


def test_reports_kernels_library_calls_breaks_and_guards():
    x = np.arange(600.0).reshape(3, 200) / 100
    report = framefuse.explain(mixed)(x)
    np.testing.assert_allclose(report.result[0], mixed(x)[0])
    first, second = report.graphs
    assert (len(first.kernels), len(first.library_calls), len(second.kernels)) == (1, 1, 1)
    assert any("float64" in guard for guard in first.guards)
    assert first.code
    start = mixed.__code__.co_firstlineno
    assert [note.location.line for note in report.breaks] == [start + 4]
    colours = colours_by_line(report.html())
    assert [colours[start + n] for n in (1, 3, 4)] == ["native", "library_call", "interpreted"]
    text = str(report)
    assert text.startswith("2 graphs, 1 graph break, 2 kernels, 1 library call\n")
    assert f"test_explain.py:{start + 3}  numpy.sort" in text


def test_compiles_afresh_and_keeps_the_backend_but_not_fullgraph():
    double = framefuse.compile(lambda x: x * 2, backend="eager")
    double(np.ones(3))
    (graph,) = framefuse.explain(double)(np.ones(3)).graphs
    assert not graph.kernels
    assert framefuse.explain(framefuse.compile(mixed, fullgraph=True))(np.ones((2, 2))).breaks


def test_says_why_a_loop_is_not_threaded():
    def running_sum(x):
        for i in range(1, len(x)):
            x[i] += x[i - 1]

    def total(x, s=0.0):
        for i in range(len(x)):
            s += x[i]
        return s

    for function, reason in (running_sum, "one pass may write"), (total, "each pass needs a value"):
        assert f"not threaded, as {reason}" in str(framefuse.explain(function)(np.ones(1_000_000)))


def test_a_kernel_names_every_line_that_is_fused_into_it():
    def chain(x):
        a = x * 2
        b = a + 1
        return b / 3

    (kernel,) = framefuse.explain(chain)(np.ones(9)).graphs[0].kernels
    assert [at.line - chain.__code__.co_firstlineno for at in kernel.locations] == [1, 2, 3]


def test_the_page_escapes_user_text_and_needs_no_other_file():
    tags = Tags(framefuse.explain(mixed)(np.ones((2, 200))).html()).found
    assert not [
        tag for tag, attributes in tags if tag == "script" or {"src", "href"} & {*attributes}
    ]
    assert {attributes.get("class") for tag, attributes in tags if tag == "rect"} == {
        "native",
        "library_call",
    }


@pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome")
def test_the_page_in_a_browser(tmp_path):
    page = tmp_path / "report.html"
    probe = """<script>document.title = JSON.stringify([
        document.scripts.length,
        new Set([...document.querySelectorAll("tr[class]")]
            .map(row => getComputedStyle(row).backgroundColor)).size,
        [...document.querySelectorAll("svg text")].every(text => text.getBBox().width < 720),
    ])</script>"""
    page.write_text(framefuse.explain(mixed)(np.ones((2, 200))).html() + probe, "utf-8")
    flags = ["--headless", "--disable-background-networking", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # or it will not start
    command = [BROWSER, *flags, f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=100).stdout
    assert "<title>[1,3,true]</title>" in shown


def test_times_each_kernel_call_and_loop():
    def relax(u):
        for _ in range(50):
            u[1:-1] = 0.5 * (u[2:] + u[:-2])
        return np.sort(u)

    report = framefuse.explain(relax)(np.ones(200_000))
    (graph,) = report.graphs
    assert graph.kernels[0].seconds > 0 < graph.library_calls[0].seconds
    for row in "ms in 50 runs .* kernel", "ms .* native loop", "ms .* numpy.sort":
        assert re.search(row, str(report))
    assert "<meter" in report.html()


def test_says_why_two_operations_are_not_fused():
    report = framefuse.explain(lambda x: x[::-1] * x.sum())(np.ones(100_000))
    assert len(report.graphs[0].kernels) == 2
    assert report.graphs[0].remarks


def test_tensors_show_their_groups_and_the_calls_left_to_torch():
    torch = pytest.importorskip("torch")
    x, w = torch.ones(512, 256), torch.ones(256, 256)
    report = framefuse.explain(lambda x: ((x * 2).tanh() @ w + 1).relu().exp())(x)
    assert str(report).startswith("1 graph, 0 graph breaks, 2 kernels, 1 library call")
    boxes = [attributes["class"] for tag, attributes in Tags(report.html()).found if tag == "rect"]
    assert boxes == ["native", "library_call", "native"]


def test_a_layer_of_torchs_is_shown_at_the_users_call():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(4, 4)
    report = framefuse.explain(lambda x: layer(x))(torch.ones(2, 4))
    assert [at.filename for at in report.graphs[0].library_calls[0].locations] == [__file__]
    assert "linear.py" not in str(report)


def test_says_why_nothing_was_compiled():
    def shout(text):
        text = text.strip()
        return text.upper()

    report = framefuse.explain(shout)("a")
    assert "shout: left to the interpreter, as it has no array work" in str(report)
    assert [*colours_by_line(report.html()).values()] == ["interpreted"] * 3
    assert "Generators" in str(framefuse.explain(lambda: (yield))())
    with framefuse.config.patch(disable=True):
        assert "FRAMEFUSE_DISABLE" in framefuse.explain(mixed)(np.ones((2, 2))).html()


def test_a_function_without_a_source_file():
    report = framefuse.explain(eval("lambda x: x + 1"))(np.ones(3))
    assert "1 kernel" in str(report)
    assert "source is not available" in report._repr_html_()


@pytest.mark.parametrize(("decorator", "flags"), [("@framefuse.compile", []), ("", ["--all"])])
def test_the_command_writes_a_page_and_keeps_the_exit_status(decorator, flags, tmp_path):
    script = tmp_path / "my script.py"
    script.write_text(
        f"import sys, numpy, framefuse\n{decorator}\ndef f(x):\n    return x * 2 + 1\n"
        "print(f(numpy.ones(2)), sys.argv[1:])\nsys.exit(3)\n"
    )
    command = [sys.executable, "-m", "framefuse", "explain", script, "-n", "5", *flags]
    run = subprocess.run(
        [*command, "--html", "r.html"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (run.returncode, run.stdout) == (3, "[3. 3.] ['-n', '5']\n")
    assert colours_by_line((tmp_path / "r.html").read_text()) == {4: "native"}


def test_the_command_prints_the_report_and_passes_on_what_follows_two_dashes(tmp_path):
    (script := tmp_path / "script.py").write_text("import sys; print(sys.argv[1:])")
    done = run_python("-m", "framefuse", "explain", script, "a", "--", "--all", "--html")
    assert done.stdout.startswith("['a', '--all', '--html']\n0 graphs")
    assert "add --all" in done.stderr


def test_the_command_does_not_overwrite_a_script(capsys):
    with pytest.raises(SystemExit):
        main(["explain", "--html", "simulate.py", __file__])
    assert "would overwrite 'simulate.py'" in capsys.readouterr().err
