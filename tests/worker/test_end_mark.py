"""How the gateway learns, through Java, where a stream's last body starts and what its status is."""

import json

from ts.context import Context, RequestProcessor
from ts.handler_utils.utils import send_intermediate_predict_response

from envelopes import AutoEnvelope


class Socket:
    def sendall(self, frame):
        pass


def last_bodies(bodies, headers):
    def handle(rows, context):
        for index, row in enumerate(rows):
            if row["body"] != b"quiet":
                context.set_response_header(index, "x-mine", "1")
                send_intermediate_predict_response(["."] * len(rows), {index: "id"}, "ok", 200, context)
            if row["body"] == b"crash":
                raise ValueError
        return ["done"] * len(rows)

    context = Context("m", ".", None, 2, None, "0.12.0", model_yaml_config={})
    context.request_ids, context.cl_socket = dict.fromkeys(range(len(bodies)), "id"), Socket()
    context.request_processor = [RequestProcessor({"explain": "False", **headers}) for _ in bodies]
    return AutoEnvelope(handle).handle([{"body": body} for body in bodies], context)


def test_only_a_request_that_streamed_is_marked():
    marked, unmarked = last_bodies([b"chatty", b"quiet"], {"Envelopes-End-Mark": "MARK"})
    assert (marked, unmarked) == (b'MARK{"status": 200, "headers": {"x-mine": "1"}}\ndone', b"done")
    assert last_bodies([b"chatty"], {}) == [b"done"]


def test_the_mark_carries_a_late_errors_status():
    (body,) = last_bodies([b"crash"], {"envelopes-end-mark": "MARK"})
    head, _, rest = body.removeprefix(b"MARK").partition(b"\n")
    assert json.loads(head)["status"] == json.loads(rest)["code"] == 503
