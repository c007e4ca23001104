"""Turn C source into a loaded library, with the system's compiler, for this CPU."""

from __future__ import annotations

import os
import platform
from collections.abc import Sequence
from pathlib import Path

from framefuse.runtime import cpu, diskcache
from framefuse.runtime.errors import ToolchainError
from framefuse.runtime.libraries import Library as Library

_THIS_CPU = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
_COMPILE = ("-pipe", "-fPIC", _THIS_CPU)
_LINK = ("-shared", "-nostdlib")  # start-up files would take a third of a small build's time
_LIBRARIES = ("-lm", "-lc", "-lgcc")
_USUAL_COMPILERS = ("cc", "gcc", "clang")


def build_library(source: str | Sequence[str], flags: Sequence[str] = ()) -> Library:
    """Compile and load one translation unit, or several, which are compiled in parallel.

    The result is kept in the disk cache, so `source` should not vary from run to run.
    """
    units = [source] if isinstance(source, str) else list(source)
    compiler = find_compiler()
    key = (*_identity(compiler), repr((_COMPILE, _LINK, tuple(flags))), *units)
    return Library(diskcache.get_or_build(key, lambda: _build(compiler, units, flags)))


def find_compiler() -> list[str]:
    """The command in ``CC``, or else a usual one, with the program's full path first."""
    chosen = os.environ.get("CC", "").strip()
    if not chosen:
        commands = [[name] for name in _USUAL_COMPILERS]
    else:
        commands = [[chosen] if _which(chosen) else _words(chosen)]
    for program, *arguments in commands:
        if path := _which(program):
            return [os.path.abspath(path), *arguments]
    cause = f"CC={chosen!r} is not a program" if chosen else "no C compiler was found"
    raise ToolchainError(cause, remedy="install gcc or clang, or set CC to a C compiler")


def _which(program: str) -> str | None:
    """Importing `shutil` for this would load three compression libraries."""
    folders = [""] if os.sep in program else os.get_exec_path()
    paths = (os.path.join(folder, program) for folder in folders)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def _words(command: str) -> list[str]:
    import shlex

    try:
        return shlex.split(command)
    except ValueError:  # a quotation mark with no partner
        return [command]


def _identity(compiler: list[str]) -> list[str]:
    """All that decides the machine code besides source and flags, found without a process."""
    programs = filter(None, map(_which, compiler))  # as in CC="ccache gcc"
    files = [(os.path.realpath(p), os.path.getsize(p), os.path.getmtime(p)) for p in programs]
    return [repr((compiler, files, platform.libc_ver())), cpu.model(), *sorted(cpu.features())]


def _build(compiler: list[str], units: list[str], flags: Sequence[str]) -> bytes:
    from framefuse.runtime import processes  # a warm start does without it and its imports

    def run(*commands: Sequence[str]) -> None:
        full = [[*compiler, *_COMPILE, *command] for command in commands]
        if failure := processes.run_all(full, folder):
            raise _failed(compiler, *failure)

    folder = ""
    try:
        folder = processes.make_folder()
        inputs = [f"unit{index}.c" for index in range(len(units))]
        for name, unit in zip(inputs, units):
            Path(folder, name).write_text(unit, encoding="utf-8")
        if len(units) > 1:
            run(*([*flags, "-c", name] for name in inputs))
            inputs = [name.removesuffix(".c") + ".o" for name in inputs]
        run([*_LINK, *inputs, *flags, *_LIBRARIES, "-o", "library.so"])
        image = Path(folder, "library.so")
        if not image.exists() or not image.stat().st_size:
            raise _failed(compiler, "wrote no library", "")
        return image.read_bytes()
    except OSError as error:
        remedy = "check that TMPDIR is a folder with free space"
        raise ToolchainError(f"the C compiler could not be run: {error}", remedy=remedy) from None
    finally:
        processes.remove_folder(folder)


def _failed(compiler: list[str], how: str, output: str) -> ToolchainError:
    errors = [line for line in output.splitlines() if "error" in line or "undefined" in line]
    detail = f": {errors[0].strip()[:200]}" if errors else ""
    return ToolchainError(
        f"the C compiler {compiler[0]} {how}{detail}",
        output,
        remedy="check it with `python -m framefuse doctor`, or set CC to another",
    )
