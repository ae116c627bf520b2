# ruff: noqa
from envelopes._server.http.server import *
