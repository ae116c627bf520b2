# ruff: noqa
from envelopes._server.http.routing import *
from envelopes._server.http.request import query_of
