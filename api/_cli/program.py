"""Run a user's script or module in this process, as the ``python`` command would."""

from __future__ import annotations

import builtins
import os
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType

TYPE_CHECKING = False  # imports here delay every program under `framefuse run`
if TYPE_CHECKING:
    import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from argparse import REMAINDER

    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("program", nargs=REMAINDER, help="the script or module, and its arguments")


def check(arguments: argparse.Namespace) -> None:
    if arguments.program[:1] == ["--"]:
        del arguments.program[0]
    if not arguments.program:
        arguments.error("name a script, or a module after -m")
    if not arguments.is_module and not os.path.exists(name := arguments.program[0]):
        arguments.error(f"cannot open {name!r}: no such file")


def execute(arguments: argparse.Namespace) -> None:
    """An exception that the program leaves is printed without our frames, and raised again."""
    sys.argv[:] = arguments.program
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    try:
        _start(main, arguments.program[0], arguments.is_module)
    except SystemExit:
        raise
    except BaseException as error:
        traceback = error.__traceback__
        while traceback and traceback.tb_frame.f_globals is globals():
            traceback = traceback.tb_next
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        sys.excepthook = lambda *_: None  # the interpreter still picks the exit status
        raise


def _start(main: ModuleType, name: str, is_module: bool) -> None:
    path = os.path.abspath(name)
    if is_module:
        _search_first(os.getcwd())
        _run_module(name)
    elif _holds_modules(path):
        _search_first(path)
        _run_module("__main__", alter_argv=False)
    else:
        _search_first(os.path.dirname(os.path.realpath(path)))
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _run_module(name: str, alter_argv: bool = True) -> None:
    import runpy

    runpy._run_module_as_main(name, alter_argv)  # type: ignore[attr-defined]  # as python -m does


def _holds_modules(path: str) -> bool:
    """Whether it is a folder or a zip file."""
    for finder in sys.path_hooks:
        try:
            return finder(path) is not None
        except ImportError:
            continue
    return False


def _search_first(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder
