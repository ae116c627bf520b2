"""Models that say which they are, and callers that count what they are told."""

import contextlib
import tempfile
import threading
from collections import Counter
from pathlib import Path

import requests

from support.gateway import gateway
from support.rig import archive, free_ports

SAYS = """
import time

def handle(rows, context):
    if rows:
        time.sleep(0.01)
        return [f"{WORD} {context.model_name} {context.manifest['model']['modelVersion']}" for row in rows]
"""


def pack(store, code, version="1.0", file_name="m.mar", name="m", config=None):
    """The file appears in the store at once, whole."""
    store.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=store.parent) as scratch:
        Path(scratch, "handler.py").write_text(code)
        return archive(scratch, name, Path(scratch, "handler.py"), config, version).replace(store / file_name)


def saying(word):
    return f"WORD = {word!r}\n{SAYS}"


def said(url, path="m"):
    return requests.post(f"{url}/predictions/{path}", b"x", timeout=60).text


@contextlib.contextmanager
def managed(store, *flags, **keywords):
    """Yields the server, and a function that makes a management call."""
    (port,) = free_ports(1)

    def manage(method, path, **options):
        return requests.request(method, f"http://127.0.0.1:{port}{path}", timeout=120, **options)

    with gateway(store, "--management-port", port, *flags, **keywords) as running:
        yield running, manage


@contextlib.contextmanager
def traffic(url, callers=4):
    """Yields a count of the answers' texts. Meanwhile every request, and every probe of readiness, must succeed."""
    counts, failures, done, counting = Counter(), [], threading.Event(), threading.Lock()

    def repeat(method, path, pause):
        with requests.Session() as session:
            while not done.wait(pause):
                try:
                    response = session.request(method, url + path, data=b"x" if method == "POST" else None, timeout=60)
                except requests.RequestException as error:
                    failures.append(repr(error))
                    continue
                if not response.ok:
                    failures.append(f"{path} {response.status_code} {response.text}")
                elif method == "POST":
                    with counting:
                        counts[response.text] += 1

    work = [("POST", "/predictions/m", 0.001)] * callers + [("GET", "/v2/health/ready", 0.02)]
    threads = [threading.Thread(target=repeat, args=one) for one in work]
    for thread in threads:
        thread.start()
    try:
        yield counts
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert not failures, Counter(failures)
    assert counts
