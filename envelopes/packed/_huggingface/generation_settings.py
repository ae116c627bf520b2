"""How a model chooses its tokens: by its generation_config.json, and by the parameters of a request over that.

transformers does the choosing, so a setting means what it means there.
"""

from __future__ import annotations

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from envelopes._tensors.errors import RequestError
from envelopes.packed._huggingface.parameters import TaskParameters
from envelopes.packed._huggingface.saved import ANY, Known
from envelopes.packed._huggingface.task import Task

_FOLLOWED = (
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "exponential_decay_length_penalty"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("num_beams", "early_stopping", "length_penalty", "guidance_scale", "watermarking_config"),
    *("repetition_penalty", "encoder_repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"),
    *("renormalize_logits", "remove_invalid_values", "forced_bos_token_id", "forced_eos_token_id"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "transformers_version", "_from_model_config", "_commit_hash"),
    *("max_matching_ngram_size", "num_assistant_tokens", "num_assistant_tokens_schedule", "target_lookbehind"),
    *("assistant_confidence_threshold", "assistant_lookbehind"),
)
_FOLLOWED_BY_WHISPER = (
    *("language", "task", "is_multilingual", "lang_to_id", "task_to_id", "forced_decoder_ids", "prev_sot_token_id"),
    *("return_timestamps", "no_timestamps_token_id", "max_initial_timestamp_index", "alignment_heads"),
    *("condition_on_prev_tokens", "prompt_condition_type", "compression_ratio_threshold", "logprob_threshold"),
    "no_speech_threshold",
)
# These only add to what `generate` returns, or have it guess tokens ahead. The text is the same without them.
_NO_MATTER = (
    *("return_dict_in_generate", "output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp", "low_memory"),
)
# These give several texts, rewrite the prompt, or need code from the hub, unless they have this value.
_ONLY_IDLE = {
    **{"num_return_sequences": 1, "num_beam_groups": 1, "diversity_penalty": 0.0, "penalty_alpha": 0.0},
    **{"token_healing": False, "is_assistant": False, "dola_layers": None, "force_words_ids": None},
}
_KNOWN = {**dict.fromkeys((*_FOLLOWED, *_NO_MATTER), ANY), **{name: (idle,) for name, idle in _ONLY_IDLE.items()}}
OF_TEXT: Known = {**_KNOWN, "stop_strings": ANY, "max_time": ANY}
OF_WHISPER: Known = {**_KNOWN, **dict.fromkeys(_FOLLOWED_BY_WHISPER, ANY)}

_GREEDY_BELOW = 1e-5  # dividing by a lower temperature would overflow
_SAMPLING = {"temperature": (0, 100), "top_p": (0, 1), "min_p": (0, 1), "typical_p": (0.001, 1)}
_NUMBERS = {"repetition_penalty": (0.01, 100), "length_penalty": (-10, 10)}
_COUNTS = {"num_beams": (1, 16), "no_repeat_ngram_size": (0, 100), "min_length": (0, 2**31)}
PARAMETER_NAMES = (*_SAMPLING, "top_k", "do_sample", "seed", *_NUMBERS, *_COUNTS, "min_new_tokens")

_one_at_a_time = threading.RLock()  # a short recording is heard within a long one's pause


def followed(task: Task, known: Known) -> Any:
    """The model's settings. An archive of release 0.1.0 loads in spite of a refusal, with that setting off."""
    settings = task.model.generation_config
    if not task.saved.read("generation_config.json", known):
        task.saved.checked(settings.to_diff_dict(), known, "config.json")
    for name in (*_NO_MATTER, *_ONLY_IDLE):
        if getattr(settings, name, None):
            setattr(settings, name, _ONLY_IDLE.get(name))
    return settings


def asked_for(parameters: TaskParameters) -> dict[str, Any]:
    """Arguments for `generate`. What the request leaves out is left to the model."""
    found: dict[str, Any] = {name: parameters.number(name, *span) for name, span in {**_SAMPLING, **_NUMBERS}.items()}
    found |= {name: parameters.whole_number(name, *span) for name, span in _COUNTS.items()}
    found["top_k"] = parameters.whole_number("top_k", -1, 2**31 - 1)
    found = {name: value for name, value in found.items() if value is not None}
    if "min_length" in found or "min_new_tokens" in parameters:  # either takes the place of both of the model's
        found = {"min_length": None, **found, "min_new_tokens": parameters.whole_number("min_new_tokens", 0, 2**31)}
    do_sample, sampling = parameters.switch("do_sample"), found.keys() & {*_SAMPLING, "top_k"}
    is_cold = found.get("temperature", 1) < _GREEDY_BELOW
    if do_sample and is_cold:
        raise RequestError("parameter do_sample is true, but a temperature of 0 leaves nothing to sample")
    if do_sample is False or is_cold:
        return {name: found[name] for name in found.keys() - sampling} | {"do_sample": False}
    if found.get("top_k") == -1:  # vLLM's word for all tokens
        found["top_k"] = 0
    return found | ({"do_sample": True} if do_sample or sampling else {})


def seed_of(parameters: TaskParameters) -> int | None:
    return parameters.whole_number("seed", -(2**63), 2**64 - 1)


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """transformers draws from torch's one generator, which forked workers inherit, and which threads would share."""
    with _one_at_a_time, torch.random.fork_rng([device] if device.type == "cuda" else []), torch.inference_mode():
        torch.manual_seed(secrets.randbits(63) if seed is None else seed)
        yield
