"""Configuration, log topics, the thread count and the progress line."""

import io
import logging
import os
import sys

import pytest
from scripts import eventually, run_python

import framefuse
from framefuse import config
from framefuse.runtime import cpu, logs, progress
from framefuse.runtime.config import Config


@pytest.mark.parametrize(
    ("text", "value"),
    [*((t, True) for t in ("1", "true", "TRUE", "on")), *((t, False) for t in ("0", "Off", ""))],
)
def test_spellings_of_a_switch_agree(text, value, monkeypatch):
    monkeypatch.setenv("FRAMEFUSE_VERBOSE", text)
    assert Config().verbose is value


@pytest.mark.parametrize(
    ("name", "text", "allowed"),
    [
        ("disable", "maybe", "1, true, on"),
        ("num_threads", "0", "whole number"),
        ("recompile_limit", "1.5", "whole number"),
        ("num_threads", "1" + "0" * 30, "whole number"),
        ("compile_timeout", "1e18", "seconds"),
        ("compile_timeout", "nan", "seconds"),
    ],
)
def test_a_bad_value_is_named_with_those_allowed(name, text, allowed, monkeypatch):
    default, variable = getattr(Config(), name), f"FRAMEFUSE_{name.upper()}"
    monkeypatch.setenv(variable, text)
    with pytest.warns(framefuse.FramefuseWarning, match=f"{variable}='{text}'.*{allowed}"):
        assert getattr(Config(), name) == default
    with pytest.raises(ValueError, match=f"config.{name} must be.*{allowed}"):
        setattr(config, name, text)


def test_bad_variables_are_named_at_the_users_line(tmp_path):
    script = tmp_path / "program.py"
    script.write_text(
        "import framefuse, numpy\n"
        "print(framefuse.compile(lambda x: x + 1)(numpy.ones(1)), framefuse.stats().kernels)\n"
    )
    bad = {"NUMTHREADS": 2, "LOGS": "gaurds", "VERBOSE": 2, "BACKEND": "llvm"}
    done = run_python(script, **{f"FRAMEFUSE_{name}": value for name, value in bad.items()})
    assert done.stdout == "[2.] 1\n"
    said = [line for line in done.stderr.splitlines() if line.startswith(f"{script}:")]
    assert len(said) == len(bad)
    for name, allowed in zip(bad, ("NUM_THREADS", "guards", "true, on", "c, debug, eager")):
        assert any(f"FRAMEFUSE_{name}" in line and allowed in line for line in said)


def test_patch_is_undone_whatever_happens():
    before = repr(config)
    with pytest.raises(KeyError), config.patch(verbose=True, num_threads=3):
        assert (config.verbose, config.num_threads) == (True, 3)
        raise KeyError
    with pytest.raises(AttributeError, match="recompile_limit"):
        config.patch(verbose=True, recompile_limt=3).__enter__()
    assert repr(config) == before


def test_topics_are_quiet_until_asked_for(capsys, caplog):
    try:
        logs.log("guards", "before")
        with pytest.warns(framefuse.FramefuseWarning, match="'gaurds'.*graph_breaks"):
            framefuse.set_logs("graph,gaurds", guards=True)
        assert [topic for topic in logs.TOPICS if logs.enabled(topic)] == ["guards", "graph"]
        logs.log("guards", "%d%%", 100)
        framefuse.set_logs("all", cache=False)
        assert [topic for topic in logs.TOPICS if not logs.enabled(topic)] == ["cache"]
    finally:
        framefuse.set_logs()
    logs.log("guards", "after")
    assert capsys.readouterr().err == "[framefuse.guards] 100%\n"
    assert caplog.record_tuples == [("framefuse.guards", logging.DEBUG, "100%")]


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 12),
        ({"cpu.max": "max 100000"}, 12),
        ({"cpu.max": "250000 100000"}, 3),
        ({"member": "0::/cpu/job", "cpu/cpu.max": "400000 100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 12),
        ({"cpu/cpu.cfs_quota_us": "20000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_the_thread_count(files, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cpu, "_CGROUP", tmp_path)
    monkeypatch.setattr(cpu, "_MEMBERSHIPS", tmp_path / "member")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(12))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with config.patch(num_threads=None):
        assert cpu.thread_count() == cores
        monkeypatch.setenv("OMP_NUM_THREADS", "5,2")
        assert cpu.thread_count() == 5
        config.num_threads = 7
        assert cpu.thread_count() == 7
        monkeypatch.undo()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(is_terminal, monkeypatch):
    stream = type("Stream", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    with progress.progress("compiling \x1bf"):
        eventually(stream.getvalue, 30 if is_terminal else 0.05)
    if is_terminal:
        assert stream.getvalue().startswith("\r\x1b[Kframefuse: compiling f (")
        assert stream.getvalue().endswith("\r\x1b[K")
    else:
        assert stream.getvalue() == ""
