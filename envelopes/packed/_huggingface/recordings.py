"""Reads the elements of a BYTES input as sound, through FFmpeg's libraries.

libsndfile would be smaller, but it guesses the length of an MP3 that does not state one, and drops what lies beyond.

An upload that broke off mostly decodes without a fault, as far as it goes, so the sound is measured against the length
that the file states. But Ogg, MP4 and WebM have a clock, which may start late, or skip a stretch in which a microphone
was muted. There, sound may be missing if the clock reaches the stated end and FFmpeg met no broken bytes on the way.
"""

from __future__ import annotations

import io
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import av
import numpy as np

from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import RequestError
from envelopes.packed._huggingface.parameters import advice_for

# FFmpeg knows hundreds more, and some are playlists, which name other files and addresses.
_ONLY_THESE_FORMATS = {"format_whitelist": "wav,mp3,flac,ogg,mov,matroska", "protocol_whitelist": "none"}
_WITHOUT_A_CLOCK = ("wav", "mp3", "flac")
# Before version 19, which has no such option, PyAV fails on a title that is not UTF-8 unless it is told not to.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
_MIN_SECONDS, _MAX_SECONDS = 0.1, 3600
_MIN_RATE, _MAX_RATE = 1000, 768_000
_MAX_SAMPLES = 2 * 48_000 * _MAX_SECONDS  # in all channels; a few kilobytes of FLAC can hold far more silence
_SPARE_SECONDS = 0.25  # encoders pad a recording, and count that in its length
_SHORTEST_GAP = 0.1
_UNKNOWN_WAV_SIZE = 0x7FFF0000  # a recorder that writes to a pipe puts a number above this for the size
_MAX_MP3_TAGS = 8
_MAX_PARTS = 1000  # files in a chain, or stretches of one format: each takes time to set up
_FILE_STARTS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        *(rb"OggS\x00\x02\x00{8}.{4}\x00{4}", rb"RIFF.{4}WAVE", rb"fLaC[\x00\x80]\x00\x00\x22"),
        *(rb"\x1aE\xdf\xa3.{1,8}B\x86\x81\x01", rb"\x00\x00\x00.ftyp"),  # WebM, and MP4
    )
]

# FFmpeg skips broken bytes, and tells only its log.
av.logging.set_level(av.logging.ERROR)
av.logging.set_skip_repeated(False)


class _Unfit(Exception):
    """Says what is wrong with a recording, as the rest of a sentence."""


class Recording:
    """`samples` is one channel of floats, with `rate` to a second. It leaves out the gaps in the clock."""

    def __init__(self, where: str, element: bytes, rate: int) -> None:
        self._rate = rate
        self._seconds, self._sample_count, self._breaks = 0.0, 0, 0
        self._gap_places, self._skipped = [0.0], [0.0]  # where in the sound each gap is, and their sum up to there
        try:
            parts = [part for file in _files(element) for part in self._read(file)]
            self.samples = np.concatenate([*parts, np.empty(0, np.float32)])
            if self._seconds < _MIN_SECONDS:
                raise _Unfit(f"lasts less than {_MIN_SECONDS} seconds")
            if not np.isfinite(self.samples).all():
                raise _Unfit("is a damaged recording: some of its samples are not numbers")
        except _Unfit as problem:
            raise RequestError(f"{where} {problem}") from None
        except (av.FFmpegError, ValueError, OSError) as error:
            raise RequestError(f"{where} is a damaged recording: {getattr(error, 'strerror', None) or error}") from None
        self.duration = self.span(0, self._seconds)["end"]

    def span(self, start: float, end: float) -> dict[str, float]:
        """When a player plays the samples from `start` to `end` seconds. Whisper may name a time past the last."""
        end = min(max(start, end), self._seconds)
        start = min(start, end)
        first, last = bisect_right(self._gap_places, start) - 1, bisect_left(self._gap_places, end) - 1
        return {"start": round(start + self._skipped[first], 3), "end": round(end + self._skipped[max(first, last)], 3)}

    def _read(self, element: bytes) -> Iterator[Array]:
        """Frame by frame, so that memory follows the length of the result and not the file's rate or channels."""
        with av.logging.Capture() as log, _opened(element) as file:
            if not file.streams.audio:
                raise _Unfit("has no sound")
            for _, frames in groupby(self._frames(file, log), lambda one: (one.rate, one.layout.name, one.format.name)):
                self._count_break()
                resampler = av.AudioResampler("flt", rate=self._rate)
                for frame in frames:
                    yield from map(_in_one_channel, resampler.resample(frame))
                yield from map(_in_one_channel, resampler.resample(None))
        _check_size(element)

    def _frames(self, file: Any, log: list[tuple[int, str, str]]) -> Iterator[Any]:
        has_clock, stated, before = file.format.name not in _WITHOUT_A_CLOCK, _stated_seconds(file), self._seconds
        clock = first = (file.start_time or 0) / av.time_base
        self._check_length(stated - first)
        for frame in self._decoded(file):
            if not _MIN_RATE <= frame.rate <= _MAX_RATE:
                raise _Unfit(f"has {frame.rate:,} samples a second; it may have {_MIN_RATE:,} to {_MAX_RATE:,}")
            if has_clock and (gap := (frame.time or 0) - clock) > _SHORTEST_GAP:
                self._gap_places.append(self._seconds)
                self._skipped.append(self._skipped[-1] + gap)
                clock += gap
            clock += frame.samples / frame.rate
            self._seconds += frame.samples / frame.rate
            self._sample_count += frame.samples * len(frame.layout.channels)
            self._check_length(self._seconds)
            yield frame
        held = self._seconds - before
        # Some writers state a length, and others the time on the clock at the end.
        reached = clock - first if stated <= first or "mov" in file.format.name else clock
        if stated > reached + _SPARE_SECONDS:
            raise _Unfit(f"is cut short: it holds {reached:.1f} of its {stated:.1f} seconds")
        faults = [text for _, source, text in log if source == file.format.name]
        if faults and max(stated, clock - first) > held + _SPARE_SECONDS:
            raise _Unfit(f"is a damaged recording: {faults[0].strip():.100}")

    def _decoded(self, file: Any) -> Iterator[Any]:
        tags = 0
        for packet in file.demux(file.streams.audio[0]):
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                tags += 1  # a tag at the end of an MP3, or between two that were joined, comes as a packet of no sound
                if file.format.name != "mp3" or tags > _MAX_MP3_TAGS:
                    raise

    def _count_break(self) -> None:
        self._breaks += 1
        if self._breaks > _MAX_PARTS:
            raise _Unfit(f"changes its format more than {_MAX_PARTS:,} times")

    def _check_length(self, seconds: float) -> None:
        if seconds > _MAX_SECONDS + _SPARE_SECONDS or self._sample_count > _MAX_SAMPLES:
            raise _Unfit(f"is too long; it may last {_MAX_SECONDS:,} seconds, and have {_MAX_SAMPLES:,} samples")


def _files(element: bytes) -> list[bytes]:
    """Files may be joined end to end. FFmpeg reads only the first, or reads all in the format of the first."""
    starts, next_page = [0], 0
    for header in next((one.finditer(element) for one in _FILE_STARTS if one.match(element)), ()):
        if header.start() > next_page:
            starts.append(header.start())
        if header[0].startswith(b"OggS"):  # each stream of one file has a first page, and they lie side by side
            next_page = element.find(b"OggS", header.end())
        if len(starts) > _MAX_PARTS:
            raise _Unfit(f"is made of more than {_MAX_PARTS:,} files")
    return [element[start:end] for start, end in zip(starts, [*starts[1:], len(element)])]


def _check_size(element: bytes) -> None:
    """FFmpeg works out the length of a WAV or Ogg file from what is there."""
    size = 0
    if element.startswith(b"RIFF"):
        size = int.from_bytes(element[4:8], "little")  # some writers count these 8 bytes, and some do not
    elif element.startswith(b"OggS"):
        table = element.rfind(b"OggS\x00") + 27  # of the last page: the sizes of its parts, after their number
        count = sum(element[table - 1 : table])
        size = table + count + sum(element[table : table + count])
    if len(element) < size < _UNKNOWN_WAV_SIZE:
        raise _Unfit(f"is cut short: it holds {len(element):,} bytes of at least {size:,}")


def _opened(element: bytes) -> Any:
    try:
        return av.open(io.BytesIO(element), "r", container_options=_ONLY_THESE_FORMATS, **_ANY_TAGS)
    except (av.FFmpegError, ValueError, OSError):
        raise _Unfit(f"is not a recording in WAV, MP3, FLAC, Ogg, M4A or WebM{advice_for(element)}") from None


def _in_one_channel(frame: Any) -> Any:
    return frame.to_ndarray().reshape(frame.samples, -1).mean(1)


def _stated_seconds(file: Any) -> float:
    """0 if the file does not say. FFmpeg then guesses an MP3's length, and gives it no encoder's delay to start at."""
    stream = file.streams.audio[0]
    if file.format.name == "mp3" and not stream.start_time:
        return 0
    if stream.duration:
        return float(stream.duration * stream.time_base)
    return (file.duration or 0) / av.time_base if len(file.streams) == 1 else 0
