"""A worker's main function: warm up as a spare, wait to be activated, run the script, report its end."""

from __future__ import annotations

import ast
import contextlib
import faulthandler
import importlib.util
import os
import pkgutil
import runpy
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from types import TracebackType

import msgspec

from endospore.host import binding
from endospore.launcher import linux
from endospore.launcher.fork_protocol import DUMP_ALL_SIGNAL, DUMP_MAIN_SIGNAL, ForkRequest
from endospore.launcher.launch_config import Program
from endospore.launcher.launcher_messages import Outcome
from endospore.pytorch.comm.teardown import keep_groups_past_reducers
from endospore.pytorch.state import generators
from endospore.recovery.job import close_open_job
from endospore.recovery.protocol.messages import RESUME_ME
from endospore.recovery.rpc.environment import CHANNEL_VARIABLE, Environment, await_activation
from endospore.variables.frames import analyse_ahead


def run(request: ForkRequest, descriptors: list[int], *, parent: int) -> None:
    """Become the worker that `request` asks for. This returns, or raises `SystemExit`, as the script does."""
    channel, program = socket.socket(fileno=descriptors[0]), request.program
    channel.set_inheritable(False)
    _become_independent(parent, *descriptors[1:])
    os.environ.update(request.environment)
    binding.apply_from_environment()
    sys.argv = [program.target, *program.arguments]
    sys.path.insert(0, str(Path(program.target).resolve().parent if program.kind == "script" else Path.cwd()))
    generators.reseed()
    keep_groups_past_reducers()
    if program.prelude:
        pkgutil.resolve_name(program.prelude)()
    if program.kind == "script":
        _warm_up(Path(program.target))
    os.environ[CHANNEL_VARIABLE] = str(channel.fileno())
    await_activation()

    me, error = os.getpid(), _attempt(lambda: _start(program))
    if (launch := Environment.read().launch) and launch.standby:  # Its end says nothing of the run.
        traceback.print_exception(error or RuntimeError("the script ended before it opened its job"))
        os._exit(1)
    if os.getpid() == me:  # The script may have forked.
        if not _outcome(error).problem:  # Closing waits for the other ranks, and the work is done by now.
            channel.send(msgspec.msgpack.encode(_outcome(error)))
        error = _attempt(lambda: close_open_job(error)) or error
    if error is not None and not isinstance(error, SystemExit):
        traceback.print_exception(type(error), error, _from_the_script(error.__traceback__))
    if os.getpid() == me:
        channel.send(msgspec.msgpack.encode(_outcome(error)))
    if error is not None:
        raise error if isinstance(error, SystemExit) else SystemExit(1)


def _become_independent(parent: int, output: int, errors: int) -> None:
    os.setsid()  # Linux shares the CPU among sessions. In one session, ranks delay each other's threads.
    linux.die_with_parent(parent)
    for source, target in ((output, 1), (errors, 2)):
        os.dup2(source, target)
        os.close(source)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_DFL)
    faulthandler.enable()
    faulthandler.register(DUMP_MAIN_SIGNAL, all_threads=False)
    faulthandler.register(DUMP_ALL_SIGNAL)


def _warm_up(script: Path) -> None:
    """Run the script's opening imports of installed packages, which is what it would do first in any case."""
    with contextlib.suppress(Exception):  # The script will meet the same error, and show it properly.
        tree = ast.parse(script.read_bytes())
        with warnings.catch_warnings(action="ignore"):
            analyse_ahead(compile(tree, script, "exec", dont_inherit=True))
        for node in tree.body:
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                continue
            if isinstance(node, ast.Import):
                wanted = [(alias.name, list[str]()) for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                wanted = [(node.module, [alias.name for alias in node.names])]
            else:
                return
            for module, names in wanted:
                if not _is_installed(module.partition(".")[0]):
                    return
                __import__(module, fromlist=names)


def _is_installed(package: str) -> bool:
    if package in sys.modules:
        return True
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return False
    return "site-packages" in Path(spec.origin).parts or package in sys.stdlib_module_names


def _start(program: Program) -> None:
    if program.kind == "script":
        runpy.run_path(program.target, run_name="__main__")
    elif program.kind == "module":
        runpy.run_module(program.target, run_name="__main__", alter_sys=True)
    else:
        # Python ignores these, and a program would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvp(program.target, sys.argv)


def _attempt(work: Callable[[], None]) -> BaseException | None:
    try:
        work()
    except BaseException as error:
        return error
    return None


def _from_the_script(frames: TracebackType | None) -> TracebackType | None:
    first = frames
    while first and first.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        first = first.tb_next
    return first


def _outcome(error: BaseException | None) -> Outcome:
    if error is None or (isinstance(error, SystemExit) and error.code in (None, 0, RESUME_ME)):
        return Outcome(status=RESUME_ME if isinstance(error, SystemExit) and error.code else 0)
    if isinstance(error, SystemExit):
        return Outcome(status=1, problem=f"exited with {error.code!r:.300}")
    return Outcome(status=1, problem=f"raised {type(error).__name__}: {error!s:.300}")
