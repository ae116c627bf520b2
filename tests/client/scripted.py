"""A server that gives fixed answers."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

X = {"x": np.float32([1, 2])}
ANSWER = {"outputs": [{"name": "y", "shape": [1], "datatype": "INT32", "data": [7], "parameters": None}], "id": None}


@contextlib.contextmanager
def scripted(answers, tls=None):
    """`answers` maps a path to a status and a body. Gives the URL, and the requests so far."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.headers["from-port"] = str(self.client_address[1])
            seen.append((self.path, self.headers, self.rfile.read(int(self.headers.get("content-length", 0)))))
            status, body = answers.get(self.path, (404, {"detail": "Not Found"}))
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            self.send_header("content-length", str(len(body)))
            self.send_header("location", "/moved")
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()
