from ts.handler_utils.utils import send_intermediate_predict_response

import envelopes


def chunks(rows, context):
    if rows is None:
        return None
    *words, last = rows[0]["data"].split(" ")
    for word in words:
        send_intermediate_predict_response([word], context.request_ids, "ok", 200, context)
    if last == "fail":
        raise envelopes.RequestError("no such word")
    return [last]


handle = envelopes.wrap(chunks)
