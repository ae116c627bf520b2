"""Transcribes recordings. Each runs by itself, as padding would change its words."""

from __future__ import annotations

import json
import zlib
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable

import torch

from envelopes._protocols.notes import TIMESTAMPS, TRANSCRIPT
from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import RequestError, quote
from envelopes.packed._huggingface import generation_settings
from envelopes.packed._huggingface.parameters import TaskParameters
from envelopes.packed._huggingface.task import OFFLINE, Task

if TYPE_CHECKING:
    from envelopes.packed._huggingface.recordings import Recording

_WINDOW_SECONDS = 30
_MAX_PROMPT_CHARACTERS = 10_000
_PAUSE_SECONDS, _SEGMENT_SECONDS = 0.5, 7  # either ends a segment that is made of words
_START_TOKENS = 4  # Whisper's decoder begins with a mark, the language, the task, and whether to give times


class _Transcriber(Task):
    input_names = ("audio",)
    gains_from_sharing = False

    def prepare(self, folder: Path) -> None:
        import transformers

        from envelopes.packed._huggingface.recordings import Recording  # needs the speech extra

        self._recording = Recording
        self._extractor: Any = transformers.AutoFeatureExtractor.from_pretrained(str(folder), **OFFLINE)
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(str(folder), **OFFLINE)

    def answer(self, inputs: dict[str, Array], parameters: TaskParameters) -> dict[str, Any]:
        timestamps, texts, notes = parameters.text(TIMESTAMPS, 10), [], []
        for ((index, element),) in self.in_slices(list(enumerate(inputs["audio"])), 1):
            recording = self._recording(f"input 'audio': element {index}", element, self._extractor.sampling_rate)
            text, details = self.transcribe(recording, parameters, timestamps)
            texts.append(text.strip())
            notes.append(json.dumps({"duration": recording.duration, **details}))
        return {"text": texts} | ({TRANSCRIPT: notes} if timestamps else {})

    @abstractmethod
    def transcribe(
        self, recording: Recording, parameters: TaskParameters, timestamps: str | None
    ) -> tuple[str, dict[str, Any]]:
        """The text, and what else OpenAI's `verbose_json` holds."""


class CtcTranscriber(_Transcriber):
    """Wav2Vec2 and its kin give a letter for each moment, so a long recording is cut into windows that overlap."""

    auto_class = "AutoModelForCTC"
    parameter_names = (TIMESTAMPS,)

    def prepare(self, folder: Path) -> None:
        import transformers

        super().prepare(folder)
        settings = [path.read_bytes() for path in folder.glob("*config.json")]
        if (folder / "alphabet.json").exists() or any(b'ProcessorWithLM"' in one for one in settings):
            self.saved.refuse("a language model for its decoder (pyctcdecode's)")
        pipeline: Any = transformers.AutomaticSpeechRecognitionPipeline(
            self.model, feature_extractor=self._extractor, tokenizer=self._tokenizer, device=self.device
        )
        self._pipeline, hear = pipeline, pipeline.forward

        def hear_and_pause(window: dict[str, Any], **arguments: Any) -> Any:
            heard = hear(window, **arguments)
            if not heard["is_last"]:
                self._pause()
            return heard

        pipeline.forward = hear_and_pause

    def transcribe(
        self, recording: Recording, parameters: TaskParameters, timestamps: str | None
    ) -> tuple[str, dict[str, Any]]:
        is_long = len(recording.samples) > _WINDOW_SECONDS * self._extractor.sampling_rate
        arguments: dict[str, Any] = {"chunk_length_s": _WINDOW_SECONDS} if is_long else {}
        details: dict[str, Any] = {"language": getattr(self._tokenizer, "target_lang", None) or "unknown"}
        if not timestamps or not hasattr(self._tokenizer, "word_delimiter_token"):
            return self._pipeline(recording.samples, **arguments)["text"], details
        found = self._pipeline(recording.samples, return_timestamps="word", **arguments)
        words = _words(found["chunks"], recording)
        details["segments"] = _grouped(words)
        return found["text"], details | ({"words": words} if timestamps == "word" else {})


def _words(chunks: list[dict[str, Any]], recording: Recording) -> list[dict[str, Any]]:
    return [{"word": one["text"].strip(), **recording.span(*map(float, one["timestamp"]))} for one in chunks]


def _grouped(words: list[dict[str, Any]]) -> list[dict[str, Any]]:
    segments: list[dict[str, Any]] = []
    for word in words:
        last = segments[-1] if segments else None
        if last and word["start"] - last["end"] < _PAUSE_SECONDS and word["end"] - last["start"] < _SEGMENT_SECONDS:
            last.update(end=word["end"], text=f"{last['text']} {word['word']}")
        else:
            segments.append(
                {"id": len(segments), "start": word["start"], "end": word["end"], "text": f" {word['word']}"}
            )
    return segments


class WhisperTranscriber(_Transcriber):
    """Whisper hears 30 seconds at a time. With timestamps, it starts each window where its last full sentence ended."""

    auto_class = "AutoModelForSpeechSeq2Seq"
    parameter_names = ("language", "task", "prompt", "temperature", "seed", "num_beams", TIMESTAMPS)

    def prepare(self, folder: Path) -> None:
        super().prepare(folder)
        self._generation = generation_settings.followed(self, generation_settings.OF_WHISPER)

    def transcribe(
        self, recording: Recording, parameters: TaskParameters, timestamps: str | None
    ) -> tuple[str, dict[str, Any]]:
        is_long = len(recording.samples) > self._extractor.n_samples
        if not hasattr(self._generation, "no_timestamps_token_id"):
            timestamps = None
            if is_long:
                raise RequestError("this model has no timestamps to join windows by; send at most 30 seconds")
        if timestamps == "word" and not hasattr(self._generation, "alignment_heads"):
            raise RequestError("this model gives no word timestamps: its generation_config.json has no alignment_heads")
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        features = self._extractor(
            recording.samples,
            sampling_rate=self._extractor.sampling_rate,
            return_attention_mask=True,
            return_tensors="pt",
            **whole,
        ).to(self.device, self.model.dtype)
        arguments = {**features, **self._arguments(parameters)}
        with generation_settings.seeded(generation_settings.seed_of(parameters), self.device):
            if timestamps:
                return self._timed(recording, arguments, timestamps == "word")
            if is_long:
                arguments |= {"return_timestamps": True, "monitor_progress": self._before_window}
            found = self.model.generate(**arguments)
        ids = found if isinstance(found, torch.Tensor) else found["sequences"]
        return self._tokenizer.decode(ids[0], skip_special_tokens=True), {}

    def _before_window(self, progress: torch.Tensor, aside: Callable[[], Any] = nullcontext) -> None:
        if progress[0, 0]:  # how much has been heard
            with aside():
                self._pause()

    def _timed(self, recording: Recording, arguments: dict[str, Any], by_word: bool) -> tuple[str, dict[str, Any]]:
        with _WindowScorer(self.model, self._tokenizer) as scorer:
            arguments["monitor_progress"] = partial(self._before_window, aside=scorer.aside)
            found = self.model.generate(
                **arguments, return_timestamps=True, return_segments=True, return_token_timestamps=by_word
            )
        (parts,), segments = found["segments"], list[dict[str, Any]]()
        for part in parts:
            text, span = self._tokenizer.decode(part["tokens"], skip_special_tokens=True), (part["start"], part["end"])
            segments.append(
                {"id": len(segments), **recording.span(*map(float, span)), "text": text}
                | {"tokens": part["tokens"].tolist(), "temperature": arguments["temperature"], **part["scores"]}
            )
        details: dict[str, Any] = {"language": scorer.language, "segments": segments}
        if by_word:
            times = torch.cat([part["token_timestamps"] for part in parts] or [torch.empty(0)])[None]
            _, more = self._tokenizer._decode_asr(  # as the pipeline does
                [{"tokens": found["sequences"].cpu(), "token_timestamps": times.cpu()}],
                return_timestamps="word",
                return_language=None,
                time_precision=_WINDOW_SECONDS / self.model.config.max_source_positions,
            )
            details["words"] = _words(more["chunks"], recording)
        return self._tokenizer.decode(found["sequences"][0], skip_special_tokens=True), details

    def _arguments(self, parameters: TaskParameters) -> dict[str, Any]:
        asked, context = generation_settings.asked_for(parameters), self.model.config.max_target_positions
        arguments = {"temperature": asked.get("temperature", 0.0), **self._language_and_task(parameters)}
        if "num_beams" in asked:
            arguments["num_beams"] = asked["num_beams"]
        if prompt := (parameters.text("prompt", _MAX_PROMPT_CHARACTERS) or "").strip():
            arguments["prompt_ids"] = self._prompt_ids(prompt, context // 2)
        if saved := self._generation.max_new_tokens:
            arguments["max_new_tokens"] = min(saved, context - _START_TOKENS - len(arguments.get("prompt_ids", ())))
        elif not self._generation.to_diff_dict().get("max_length"):  # or it would be cut off after 20 tokens
            arguments["max_length"] = context
        return arguments

    def _prompt_ids(self, prompt: str, most: int) -> Any:
        """Text that Whisper takes to have come just before the recording."""
        try:
            ids = self._tokenizer.get_prompt_ids(prompt, return_tensors="pt")
        except ValueError:
            raise RequestError("parameter prompt holds one of the model's special tokens") from None
        if len(ids) > most:
            raise RequestError(f"parameter prompt has {len(ids) - 1:,} tokens; the model takes {most - 1}")
        return ids.to(self.device)

    def _language_and_task(self, parameters: TaskParameters) -> dict[str, Any]:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        config = self._generation
        is_multilingual = getattr(config, "is_multilingual", True) and hasattr(config, "lang_to_id")
        chosen = {}
        if language := parameters.text("language", 100):
            code = TO_LANGUAGE_CODE.get(language.lower(), language.lower())
            if f"<|{code}|>" not in (config.lang_to_id if is_multilingual else ["<|en|>"]):
                known = "a language that the model knows, such as en or english" if is_multilingual else "en"
                raise RequestError(f"parameter language must be {known}, not {quote(language)}")
            chosen["language"] = f"<|{code}|>"
        if task := parameters.text("task", 100):
            if task not in ("transcribe", "translate"):
                raise RequestError(f"parameter task must be transcribe or translate, not {quote(task)}")
            chosen["task"] = task  # an English model's transcript is its translation too
        return chosen if is_multilingual else {}


class _WindowScorer:
    """Within it, each segment has the `scores` that OpenAI gives for its window.

    transformers keeps all that the model computed for a window in its `result`. With word timestamps, that is
    gigabytes for minutes of sound, and no argument turns it off. So this steps in where a window is cut into segments.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer
        self.language = "english"  # a model that knows no other does not name it

    def __enter__(self) -> _WindowScorer:
        self._attention = self._model.config._attn_implementation  # word timestamps would change it for good
        self._hook = self._model.get_encoder().register_forward_hook(self._keep_heard)
        self._model._retrieve_segment = self._segments
        return self

    def __exit__(self, *_: object) -> None:
        del self._model._retrieve_segment
        self._hook.remove()
        self._model.config._attn_implementation = self._attention

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Gives the model back as it was, for other requests."""
        attention = self._model.config._attn_implementation
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()
            self._model.config._attn_implementation = attention

    def _keep_heard(self, encoder: Any, inputs: Any, outputs: Any) -> None:
        self._heard = outputs[0][:1]

    def _segments(self, **window: Any) -> tuple[list[dict[str, Any]], Any]:
        from transformers.models.whisper.tokenization_whisper import LANGUAGES

        segments, advance = type(self._model)._retrieve_segment(**window)
        config, start, written = self._model.generation_config, window["decoder_input_ids"][0], window["seek_sequence"]
        for token in self._tokenizer.convert_ids_to_tokens(start.tolist()):
            self.language = LANGUAGES.get(token[2:-2], self.language) if token.startswith("<|") else self.language
        ids = torch.cat([start, written])
        logits = self._model(encoder_outputs=(self._heard,), decoder_input_ids=ids[None], use_cache=False).logits[0]
        chances, text = (
            logits.float().log_softmax(1),
            self._tokenizer.decode(written, skip_special_tokens=True).encode(),
        )
        first = start.tolist().index(config.decoder_start_token_id)
        scores = {
            "seek": round(float(window["time_offset"][0]) * 100),
            "avg_logprob": float(chances[len(start) - 1 : -1].gather(1, written[:, None]).sum()) / (len(written) + 1),
            "compression_ratio": len(text) / len(zlib.compress(text)),
            "no_speech_prob": float(chances[first, config.no_timestamps_token_id - 1].exp()),
        }
        result = window["seek_outputs"][0]
        kept = {"token_timestamps": result["token_timestamps"]} if window["return_token_timestamps"] else {}
        return [segment | {"scores": scores, "result": kept} for segment in segments], advance
