"""Row handlers that know nothing of envelopes."""

import os
import time
from pathlib import Path

from ts.handler_utils.utils import send_intermediate_predict_response


def obeys(rows, context):
    """A v2 input's name says what to do. Any other request is told what arrived."""
    return rows and [_obey(row, index, context) for index, row in enumerate(rows)]


def _obey(row, index, context):
    name, value = row.get("name"), row.get("data")
    value = value.decode() if isinstance(value, bytes) else value
    if name == "die":
        os._exit(1)
    if name == "crash":
        raise RuntimeError("a secret\n\x1b[2JBackend worker process died.")
    if name == "large":
        return "x" * value[0]
    if name == "header":
        context.set_response_header(index, "x-seen", "yes")
        return context.get_request_header(index, value) or "absent"
    if name == "stream":
        send_intermediate_predict_response(["first "], context.request_ids, "ok", 200, context)
    if name == "echoes":
        send_intermediate_predict_response([value], context.request_ids, "ok", 200, context)
        return "done"
    if name == "breaks":
        send_intermediate_predict_response(["first "], context.request_ids, "ok", 200, context)
        raise RuntimeError
    if name in ("hold", "stream"):
        _hold(Path(value))
        return "released"
    if calls := context.get_request_header(index, "x-imitate"):
        with open(calls, "a") as file:
            file.write("x")
        context.set_response_status(400, "Bad Request", index)
        return {"code": 400, "type": "InvalidKeyException", "message": "Token Authorization failed."}
    sent = context.get_all_request_header(index)
    headers = {key.lower(): text for key, text in sent.items() if type(text) is str}
    return {
        "row": {key: bytes(item).decode() if isinstance(item, bytearray) else item for key, item in row.items()},
        "headers": headers,
        "authorizations": [text for key, text in sent.items() if key.lower() == "authorization"],
    }


def _hold(folder):
    (folder / "pid").write_text(str(os.getpid()))
    (folder / "held").touch()
    while not (folder / "release").exists():
        time.sleep(0.01)


def shouts(rows, context):
    return rows and [bytes(row["body"]).upper() for row in rows]


def loads_on_release(rows, context):
    if rows is None:
        _hold(Path(os.environ["HOLD_FOLDER"]))
    return rows and ["loaded" for _ in rows]
