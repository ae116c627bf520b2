"""Transcribes recordings, through transformers' pipeline. Each runs by itself, as padding would change its words."""

from __future__ import annotations

from abc import abstractmethod
from pathlib import Path
from typing import Any

from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import RequestError, quote
from envelopes.packed._huggingface.parameters import TaskParameters
from envelopes.packed._huggingface.task import OFFLINE, Task

_WINDOW_SECONDS = 30
_MAX_PROMPT_CHARACTERS = 10_000


class _Transcriber(Task):
    input_names = ("audio",)
    gains_from_sharing = False

    def prepare(self, folder: Path) -> None:
        import transformers

        from envelopes.packed._huggingface import recordings  # needs the speech extra

        self._decoded = recordings.decoded
        extractor = transformers.AutoFeatureExtractor.from_pretrained(str(folder), **OFFLINE)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(str(folder), **OFFLINE)
        self._rate = extractor.sampling_rate
        self._pipeline: Any = transformers.AutomaticSpeechRecognitionPipeline(
            self.model, feature_extractor=extractor, tokenizer=tokenizer, device=self.device
        )

    def answer(self, inputs: dict[str, Array], parameters: TaskParameters) -> dict[str, Any]:
        texts = []
        for index, element in enumerate(inputs["audio"]):
            samples = self._decoded("audio", index, element, self._rate)
            arguments = self.pipeline_arguments(parameters, len(samples) > _WINDOW_SECONDS * self._rate)
            texts.append(self._pipeline(samples, **arguments)["text"].strip())
        return {"text": texts}

    @abstractmethod
    def pipeline_arguments(self, parameters: TaskParameters, is_long: bool) -> dict[str, Any]: ...


class CtcTranscriber(_Transcriber):
    """Wav2Vec2 and its kin give a letter for each moment, so a long recording is cut into windows that overlap."""

    auto_class = "AutoModelForCTC"

    def pipeline_arguments(self, parameters: TaskParameters, is_long: bool) -> dict[str, Any]:
        return {"chunk_length_s": _WINDOW_SECONDS} if is_long else {}


class WhisperTranscriber(_Transcriber):
    """Whisper hears 30 seconds at a time. With timestamps, it starts each window where its last full sentence ended."""

    auto_class = "AutoModelForSpeechSeq2Seq"
    parameter_names = ("language", "task", "prompt")

    def pipeline_arguments(self, parameters: TaskParameters, is_long: bool) -> dict[str, Any]:
        # The pipeline's own defaults are five beams, and fewer tokens than 30 seconds of some languages take.
        length = {"max_new_tokens": None, "max_length": self.model.config.max_target_positions}
        generation: dict[str, Any] = {
            "num_beams": 1,
            "do_sample": False,
            **length,
            **self._language_and_task(parameters),
        }
        if prompt := (parameters.text("prompt", _MAX_PROMPT_CHARACTERS) or "").strip():
            generation["prompt_ids"] = self._prompt_ids(prompt)
        return {"return_timestamps": is_long, "generate_kwargs": generation}

    def _prompt_ids(self, prompt: str) -> Any:
        """Text that Whisper takes to have come just before the recording. It may fill half of the context."""
        try:
            ids = self._pipeline.tokenizer.get_prompt_ids(prompt, return_tensors="pt")
        except ValueError:
            raise RequestError("parameter prompt holds one of the model's special tokens") from None
        if len(ids) > (most := self.model.config.max_target_positions // 2):
            raise RequestError(f"parameter prompt has {len(ids) - 1:,} tokens; the model takes {most - 1}")
        return ids.to(self.device)

    def _language_and_task(self, parameters: TaskParameters) -> dict[str, str]:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        config = self.model.generation_config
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
