"""What a tensor handler may say about each row beside its outputs, for the protocols that report it.

A note is returned like an output, with one value for each row, and is cut among the callers like one. Only the text
dialects see it: it is in no v2, TF-Serving or SageMaker reply.
"""

from __future__ import annotations

PROMPT_TOKENS = "envelopes.prompt_tokens"
COMPLETION_TOKENS = "envelopes.completion_tokens"
FINISH_REASON = "envelopes.finish_reason"  # "stop" or "length"
TRANSCRIPT = "envelopes.transcript"  # as JSON, the fields of OpenAI's verbose_json
TIMESTAMPS = "envelopes.timestamps"  # no note, but the parameter that asks for that one: "segment" or "word"

NOTES = frozenset({PROMPT_TOKENS, COMPLETION_TOKENS, FINISH_REASON, TRANSCRIPT})
