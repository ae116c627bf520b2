"""Serves a Hugging Face model from the files in its archive.

A recipe's `kind` is a key of `TASKS`. Whatever can be read off the model's own files, or found by trying the model, is
settled when it loads and not stored in the recipe.

transformers is imported only when a model loads, since archives of other kinds are served without it.
"""

from __future__ import annotations

from envelopes.packed._huggingface.classification import Reranker, TextClassifier
from envelopes.packed._huggingface.embedding import RecipeEmbedder, TextEmbedder
from envelopes.packed._huggingface.fill_mask import MaskFiller
from envelopes.packed._huggingface.picture_embedding import ImageEmbedder, TextAndImageEmbedder
from envelopes.packed._huggingface.pictures import ImageClassifier, ObjectDetector, TimmClassifier
from envelopes.packed._huggingface.question_answering import QuestionAnswerer
from envelopes.packed._huggingface.speech_to_text import CtcTranscriber, WhisperTranscriber
from envelopes.packed._huggingface.task import Task
from envelopes.packed._huggingface.text_generation import TextGenerator, TextTransformer
from envelopes.packed._huggingface.token_classification import TokenClassifier

TASKS: dict[str, type[Task]] = {
    "text-classification": TextClassifier,
    "reranking": Reranker,
    "sentence-embedding": TextEmbedder,
    "text-embedding": RecipeEmbedder,
    "token-classification": TokenClassifier,
    "question-answering": QuestionAnswerer,
    "fill-mask": MaskFiller,
    "text-generation": TextGenerator,
    "text-to-text": TextTransformer,
    "image-classification": ImageClassifier,
    "image-embedding": ImageEmbedder,
    "text-and-image-embedding": TextAndImageEmbedder,
    "timm-classification": TimmClassifier,
    "object-detection": ObjectDetector,
    "speech-to-text-whisper": WhisperTranscriber,
    "speech-to-text-ctc": CtcTranscriber,
}
