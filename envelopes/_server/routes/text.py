# ruff: noqa
from envelopes._server.rest.text_endpoints import ROUTES as ROUTES
