"""TEI's /tokenize and /info. The model does not run for them, so their requests hold the reply."""

from __future__ import annotations

from envelopes._protocols.model import Model
from envelopes._protocols.text import names
from envelopes._protocols.text.answers import encoded
from envelopes._protocols.text.fields import Fields
from envelopes._tensors.errors import RequestError, quote
from envelopes._tensors.json_writer import write_json
from envelopes._tensors.messages import Message, Reply, Request

_MOST_BYTES = 200_000  # each may be a token, whose entry in the reply is some 70 bytes


def parse_tokenize(message: Message, model: Model) -> Request:
    fields = Fields.of(message, model)
    texts = fields.strings("inputs", required=True)
    adds_tokens, prompt_name = fields.switch("add_special_tokens") is not False, fields.string("prompt_name")
    fields.refuse_the_rest(harmless=("model",))
    if model.encoder is None:
        raise RequestError(f"this route is for a packed embedder, reranker or classifier, and not {quote(model.name)}")
    if sum(map(len, encoded(texts, "inputs", model))) > _MOST_BYTES:
        raise RequestError(f"this route takes {_MOST_BYTES:,} bytes of text at a time; send less")
    return _answered(model.encoder.tokens(texts, adds_tokens, prompt_name))


def parse_info(message: Message, model: Model) -> Request:
    """What only a packed model can tell is null for another."""
    facts = model.encoder.facts() if model.encoder else {}
    if facts.get("pooling") or names.fits(model.schema, names.TEI_EMBED):
        kind = {"embedding": {"pooling": facts.get("pooling")}}
    elif facts or names.fits(model.schema, names.TEI_RERANK):
        labels = facts.get("labels") or {"0": "LABEL_0"}
        is_reranker = len(labels) == 1 and names.fits(model.schema, names.TEI_RERANK)
        numbers = {label: int(number) for number, label in labels.items()}
        kind = {"reranker" if is_reranker else "classifier": {"id2label": labels, "label2id": numbers}}
    else:
        raise RequestError(f"this route is for an embedder, a reranker or a classifier, and not {quote(model.name)}")
    length = facts.get("length")
    return _answered(
        {
            **dict.fromkeys(("model_id", "served_model_name"), model.name),
            **dict.fromkeys(("model_sha", "sha", "docker_label")),
            "model_dtype": facts.get("dtype"),
            "model_type": kind,
            "max_input_length": length,
            "max_batch_tokens": length and length * model.settings.max_rows,
            "max_batch_requests": model.batch_size,
            "max_client_batch_size": model.settings.max_rows,
            "auto_truncate": facts.get("truncates"),
        }
    )


def _answered(document: object) -> Request:
    return Request(reply_options=Reply(write_json(document)), rows=())
