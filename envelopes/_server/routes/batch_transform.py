# ruff: noqa
from envelopes._server.rest.batch_transform import ROUTES as ROUTES
