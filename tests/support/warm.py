"""Starts the tests' Python programs by forking a process that has imported torch: 0.1 s in place of 2 to 6.

`install` changes `subprocess.Popen`, so a test starts `envelopes` or `torchserve` as it would anyway, and gets a real
child with its own arguments, variables, folder and files. Only other people's libraries are imported beforehand.

    pytest ── template               has imported the libraries, and forks
       ├───── envelopes serve        a fork of the template, which pytest adopts
       │         └── fork server     a spare that the command forked before it began; or the trial process of `pack`
       └───── torchserve ── java ── stand-in, which lives and dies with a worker that the template has forked

A program is started afresh if the fork could tell: when a variable that libraries read on import differs, or its
PYTHONPATH hides a loaded module. Add `COLD` to its variables to ask for that, as a test of start-up, imports or memory
must. `pytest --cold` does so for all.
"""

import atexit
import contextlib
import ctypes
import fcntl
import gc
import importlib
import inspect
import io
import json
import os
import pkgutil
import re
import resource
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path

COLD = {"TESTS_COLD_START": "1"}
TORCH = (
    *("torch", "torch._dynamo", "torch.export.pt2_archive._package", "ml_dtypes", "ts.model_loader"),
    *("click", "requests", "yaml", "psutil", "uvloop", "prometheus_client", "google.protobuf.message_factory"),
)
HUGGING_FACE = (
    *TORCH,
    *("transformers.modeling_utils", "transformers.generation.utils", "transformers.processing_utils"),
    *(f"transformers.models.auto.{kind}_auto" for kind in ("modeling", "tokenization", "processing")),
)

_READ_ON_IMPORT = re.compile(
    r"TESTS_COLD_START|HF_(?!HUB_OFFLINE)|TRANSFORMERS_|OMP_|MKL_|OPENBLAS_|TORCH_|PROMETHEUS_"
    r"|LD_|LANG$|LC_ALL|PYTHON(?!PATH|UNBUFFERED)"
)
_COMMANDS = [str(Path(sys.executable).with_name(name)) for name in ("envelopes", "torchserve")]
_QUICK_JVM = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]
_PR_SET_CHILD_SUBREAPER = 36
_execute_child = subprocess.Popen._execute_child


def _divert(start):
    """`start(launch, descriptors)` gives the id of a new child of this process, or None to leave it to `Popen`."""

    def execute_child(self, *arguments):
        given = inspect.signature(_execute_child).bind(self, *arguments).arguments
        unusual = ("executable", "preexec_fn", "shell", "uid", "gid")
        if isinstance(given["args"], (str, bytes, os.PathLike)) or any(map(given.get, unusual)):
            return _execute_child(self, *arguments)
        command = list(map(os.fsdecode, given["args"]))
        launch = _launch(command, given["cwd"], given["env"], given["start_new_session"])
        standard = enumerate(given[name] for name in ("p2cread", "c2pwrite", "errwrite"))
        descriptors = {number: number if own == -1 else own for number, own in standard}
        descriptors.update({number: number for number in given["pass_fds"]})
        is_plain = given.get("process_group", -1) == given["umask"] == -1
        if pid := is_plain and start(launch, descriptors):
            self.pid, self._child_created = pid, True
            pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
            return self._close_pipe_fds(*map(given.get, pipes))
        return _execute_child(self, command, *arguments[1:])

    subprocess.Popen._execute_child = execute_child


def _launch(command, cwd=None, variables=None, new_session=False):
    variables = os.environ if variables is None else variables
    return {
        "command": command,
        "cwd": os.path.abspath(cwd or "."),
        "variables": {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()},
        "new_session": new_session,
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "cores": list(os.sched_getaffinity(0)),
    }


def _send(link, launch, descriptors):
    socket.send_fds(link, [json.dumps({**launch, "numbers": list(descriptors)}).encode()], list(descriptors.values()))


def _receive(link):
    message, descriptors, _, _ = socket.recv_fds(link, 1 << 20, 64)
    return json.loads(message or "null"), descriptors


def _is_command(command):
    return command[0] in _COMMANDS or command[:3] == [sys.executable, "-m", "envelopes._cli.container"]


def _spares_for(command):
    """One for the fork server or the trial process, and both where `serve` packs a file first."""
    if command[1:2] == ["serve"]:
        return 1 if {"--model-store", "--drop-in", "--attach"} & set(command) else 2
    return int(command[1:2] in (["pack"], ["-m"]))


def _link():
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _read_on_import(variables):
    return {name: value for name, value in variables.items() if _READ_ON_IMPORT.match(name)}


_IMPORTED_WITH = _read_on_import(os.environ)


# In pytest.


class Templates:
    def __init__(self):
        self.libraries = TORCH
        self._variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self._folder = tempfile.TemporaryDirectory(prefix="warm")
        self._running = {}
        self._adopting = threading.Lock()

    def install(self):
        _divert(self._start)

    def close(self):
        subprocess.Popen._execute_child = _execute_child
        while self._running:
            self._running.popitem()[1][1].communicate()
        self._folder.cleanup()

    def _start(self, launch, descriptors):
        if not _is_command(launch["command"]) or launch["variables"].keys() & COLD:
            return None
        prctl = ctypes.CDLL(None).prctl
        with self._adopting, _link() as link:
            link.connect(self._address())
            prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # only for now: other orphans are not ours to wait for
            try:
                _send(link, launch, descriptors)
                pid = int(link.recv(32))
                link.recv(1)  # it closes once the child is an orphan
            finally:
                prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        return pid

    def _address(self):
        if self.libraries not in self._running:
            address = f"{self._folder.name}/{len(self._running)}"
            stand_in = Path(f"{address}-python")
            code = f"import runpy; runpy.run_path({__file__!r})['stand_in']({address!r})"
            stand_in.write_text(f"#!{sys.executable} -IS\n{code}\n")
            stand_in.chmod(0o755)
            with _link() as listener:
                listener.bind(address)
                listener.listen(64)
                room = " " * 8192  # for `_appear_as`
                process = subprocess.Popen(
                    [sys.executable, __file__, str(listener.fileno()), *self.libraries, room],
                    env={**self._variables, "ROOM": room},
                    stdin=subprocess.PIPE,
                    pass_fds=[listener.fileno()],
                )
            self._running[self.libraries] = address, process
        return self._running[self.libraries][0]


def is_spare(process):
    """Of a psutil process: whether it is one of the rig's, which the program has not used."""
    with contextlib.suppress(Exception):  # it has ended
        return process.cmdline()[0].strip() == "spare"


# In the stand-in, which TorchServe takes for Python.


def stand_in(address):
    command = [sys.executable, *sys.argv[1:]]
    if not command[1].endswith("model_service_worker.py"):
        os.execv(sys.executable, command)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with _link() as link:
        link.connect(address)
        _send(link, {**_launch(command), "frontend": os.getppid()}, {0: 0, 1: 1, 2: 2})
        status = int(link.recv(32) or 1)
    if status < 0:
        os.kill(os.getpid(), -status)
    os._exit(status)


# In the template and its forks.


class _Offline:
    """The hub reads this variable on import, and `pack` sets it just before."""

    def __bool__(self):
        return os.environ.get("HF_HUB_OFFLINE") == "1"


def _serve(listener, libraries):
    del sys.path[0]
    gc.disable()
    for name in libraries:
        importlib.import_module(name)
    if hub := sys.modules.get("huggingface_hub.constants"):
        hub.HF_HUB_OFFLINE = _Offline()
    gc.freeze()
    gc.enable()
    python = f"{listener.getsockname()}-python"
    while 0 not in select.select([0, listener], [], [])[0]:
        with listener.accept()[0] as link:
            launch, descriptors = _receive(link)
            if launch and not (parent := os.fork()):
                listener.close()
                _be_parent(link, launch, descriptors, python)
            for descriptor in descriptors:
                os.close(descriptor)
            if launch and not launch.get("frontend"):
                os.waitpid(parent, 0)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def _be_parent(link, launch, descriptors, python):
    try:
        if launch.get("frontend"):  # a worker reads TorchServe's settings from its parent
            frontend = importlib.import_module("psutil").Process(launch["frontend"])
            os.chdir(frontend.cwd())
            _appear_as(frontend.cmdline(), frontend.environ())
        if not (pid := os.fork()):
            link.close()
            _become(launch, descriptors, python)
        for descriptor in descriptors:
            os.close(descriptor)
        if launch.get("frontend"):
            threading.Thread(target=lambda: link.recv(1) or os.kill(pid, signal.SIGKILL)).start()
            link.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        else:
            link.send(b"%d" % pid)
    finally:
        os._exit(0)


def _become(launch, descriptors, python):
    """Does what `exec` and Python's own start would, runs the program, and never returns."""
    status = 1
    try:
        command, variables = launch["command"], launch["variables"]
        _take_over(launch, descriptors)
        entries = [os.path.abspath(one) for one in variables.get("PYTHONPATH", "").split(os.pathsep) if one]
        hides = any(one.name in sys.modules for one in pkgutil.iter_modules(set(entries) - set(sys.path)))
        if hides or _read_on_import(variables) != _IMPORTED_WITH:
            os.execve(command[0], command, variables)
        _appear_as(command if command[0] == sys.executable else [sys.executable, *command], variables)
        tempfile.tempdir = None
        sys.modules["torch"].default_generator.seed()
        importlib.import_module("numpy.random").seed()
        _open_streams(is_unbuffered="-u" in command[1:2] or bool(variables.get("PYTHONUNBUFFERED")))
        if _is_command(command):
            _warm_children(python, spares=_spares_for(command))
        _run(command, entries)
        status = 0
    except SystemExit as stop:
        status = stop.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(BaseException):
            threading._shutdown()
            atexit._run_exitfuncs()
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def _take_over(launch, descriptors):
    resource.setrlimit(resource.RLIMIT_NOFILE, launch["open_files"])
    os.sched_setaffinity(0, launch["cores"])
    os.chdir(launch["cwd"])
    if launch["new_session"]:
        os.setsid()
    out_of_the_way = [fcntl.fcntl(one, fcntl.F_DUPFD, max(launch["numbers"]) + 1) for one in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(out_of_the_way, launch["numbers"]):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _open_streams(is_unbuffered):
    def text(number, like):
        file = open(number, "wb" if number else "rb", 0 if number and is_unbuffered else -1, closefd=False)  # noqa: SIM115
        by_line = number == 2 or file.isatty()
        return io.TextIOWrapper(file, like.encoding, like.errors, line_buffering=by_line, write_through=is_unbuffered)

    streams = [text(number, like) for number, like in enumerate((sys.stdin, sys.stdout, sys.stderr))]
    sys.stdin, sys.stdout, sys.stderr = sys.__stdin__, sys.__stdout__, sys.__stderr__ = streams


def _appear_as(command, variables):
    """Sets the variables, and rewrites what `ps` and psutil read, since processes know each other by it."""
    ctypes.CDLL(None).clearenv()
    os.environ.clear()
    os.environ.update(variables)
    bounds = list(map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:49]))
    for (start, end), words in (bounds[:2], command), (bounds[2:], map("=".join, variables.items())):
        text = b"\0".join(map(os.fsencode, words))[: end - start - 1]
        ctypes.memmove(start, text.ljust(end - start, b"\0"), end - start)


def _run(command, import_path):
    arguments = command[1:] if command[0] == sys.executable else command
    arguments = arguments[1:] if arguments[0] == "-u" else arguments
    if arguments[0] == "-m":
        sys.argv, sys.path[:0] = arguments[1:], [os.getcwd(), *import_path]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[:0] = arguments, [os.path.dirname(arguments[0]), *import_path]
        if any(Path(entry, "sitecustomize.py").exists() for entry in import_path):
            importlib.import_module("sitecustomize")
        runpy.run_path(arguments[0], run_name="__main__")


def _warm_children(python, spares):
    """Spares are forked now, while this process has no threads and no state of its own. Each serves once."""
    waiting = []
    for _ in range(spares):
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        if not (pid := os.fork()):
            for link in (ours, *(link for _, link in waiting)):
                link.close()
            _be_spare(theirs, python)
        theirs.close()
        waiting.append((pid, ours))

    def start(launch, descriptors):
        command = launch["command"]
        if "org.pytorch.serve.ModelServer" in command:
            command[command.index("--python") + 1] = python
            command[1:1] = _QUICK_JVM
        elif waiting and command[0] == sys.executable and re.match(r"(-u )?-m envelopes\.", " ".join(command[1:])):
            pid, link = waiting.pop()
            with link:
                _send(link, launch, descriptors)
            return pid
        return None

    _divert(start)


def _be_spare(link, python):
    try:
        with open(os.devnull, "r+b") as nothing:
            for number in range(3):
                os.dup2(nothing.fileno(), number)
        _appear_as(["spare"], {})
        with link:
            launch, descriptors = _receive(link)
        if launch:
            _become(launch, descriptors, python)
    finally:
        os._exit(0)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:-1])
