"""Reads the elements of a BYTES input as sound, through FFmpeg's libraries.

libsndfile would be smaller, but it guesses the length of an MP3 that does not state one, and drops what lies beyond.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any

import av
import numpy as np

from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import RequestError
from envelopes.packed._huggingface.file_advice import advice_for

# FFmpeg knows hundreds more, and some are playlists, which name other files and addresses.
_ONLY_THESE_FORMATS = {"format_whitelist": "wav,mp3,flac,ogg,mov,matroska", "protocol_whitelist": "none"}
# Before version 19, which has no such option, PyAV fails on a title that is not UTF-8 unless it is told not to.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
_MIN_SECONDS, _MAX_SECONDS = 0.1, 3600
_MIN_RATE, _MAX_RATE = 1000, 768_000
_MAX_SAMPLES = 2 * 48_000 * _MAX_SECONDS  # in all channels; a few kilobytes of FLAC can hold far more silence
_SPARE_SECONDS = 0.25  # encoders pad a recording, and count that in its length
_UNKNOWN_WAV_SIZE = 0x7FFF0000  # a recorder that writes to a pipe puts a number above this for the size
_MAX_MP3_TAGS = 8


class _Unfit(Exception):
    """Says what is wrong with a recording, as the rest of a sentence."""


def decoded(name: str, index: int, element: bytes, rate: int) -> Array:
    """The recording in one channel of floats, with `rate` samples a second."""
    where = f"input {name!r}: element {index}"
    try:
        file = av.open(io.BytesIO(element), "r", container_options=_ONLY_THESE_FORMATS, **_ANY_TAGS)
    except (av.FFmpegError, ValueError, OSError):
        advice = advice_for(element)
        raise RequestError(f"{where} is not a recording in WAV, MP3, FLAC, Ogg, M4A or WebM{advice}") from None
    try:
        with file:
            if not file.streams.audio:
                raise _Unfit("has no sound")
            samples = _resampled(file, rate)
            _check_whole(file, element, len(samples) / rate)
    except _Unfit as problem:
        raise RequestError(f"{where} {problem}") from None
    except (av.FFmpegError, ValueError, OSError) as error:
        raise RequestError(f"{where} is a damaged recording: {getattr(error, 'strerror', None) or error}") from None
    if not np.isfinite(samples).all():
        raise RequestError(f"{where} is a damaged recording: some of its samples are not numbers")
    return samples


def _resampled(file: Any, rate: int) -> Array:
    """Frame by frame, so that memory follows the length of the result and not the file's rate or channels."""
    resampler = av.AudioResampler("flt", rate=rate)
    parts = [np.empty(0, np.float32)]
    for frame in _frames(file):
        parts += [one.to_ndarray().reshape(one.samples, -1).mean(1) for one in resampler.resample(frame)]
    return np.concatenate(parts)


def _frames(file: Any) -> Iterator[Any]:
    """Ends with None, which has a resampler give up what it holds."""
    seconds, samples, tags = 0.0, 0, 0
    _check_length(_stated_seconds(file), 0)
    for packet in file.demux(file.streams.audio[0]):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            tags += 1  # a tag at the end of an MP3, or between two that were joined, comes as a packet of no sound
            if file.format.name != "mp3" or tags > _MAX_MP3_TAGS:
                raise
            continue
        for frame in frames:
            if not _MIN_RATE <= frame.rate <= _MAX_RATE:
                raise _Unfit(f"has {frame.rate:,} samples a second; it may have {_MIN_RATE:,} to {_MAX_RATE:,}")
            seconds += frame.samples / frame.rate
            samples += frame.samples * len(frame.layout.channels)
            _check_length(seconds, samples)
            yield frame
    yield None


def _check_length(seconds: float, samples: int) -> None:
    if seconds > _MAX_SECONDS + _SPARE_SECONDS or samples > _MAX_SAMPLES:
        raise _Unfit(f"is too long; a recording may last {_MAX_SECONDS:,} seconds, and have {_MAX_SAMPLES:,} samples")


def _stated_seconds(file: Any) -> float:
    """0 if the file does not say. FFmpeg then guesses an MP3's length, and gives it no encoder's delay to start at."""
    stream = file.streams.audio[0]
    if file.format.name == "mp3" and not stream.start_time:
        return 0
    if stream.duration:
        return float(stream.duration * stream.time_base)
    return (file.duration or 0) / av.time_base if len(file.streams) == 1 else 0


def _check_whole(file: Any, element: bytes, seconds: float) -> None:
    """An upload that broke off mostly decodes without a fault, as far as it goes."""
    if (stated := _stated_seconds(file)) > seconds + _SPARE_SECONDS:
        raise _Unfit(f"is cut short: it holds {seconds:.1f} of its {stated:.1f} seconds")
    # FFmpeg takes a WAV file's length from its real size. Some writers count the 8 bytes before the size too.
    if element.startswith(b"RIFF") and len(element) < (size := int.from_bytes(element[4:8], "little")):
        if size < _UNKNOWN_WAV_SIZE:
            raise _Unfit(f"is cut short: it holds {len(element):,} of its {size + 8:,} bytes")
    if seconds < _MIN_SECONDS:
        raise _Unfit(f"lasts less than {_MIN_SECONDS} seconds")
