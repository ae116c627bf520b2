# ruff: noqa
from envelopes._server.routes.endpoints import *
