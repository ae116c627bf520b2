"""Reading recordings, and transcribing them with a tiny model. Whisper is among the real models."""

import io
import json
import sys

import av
import numpy as np
import pytest
import soundfile
import torch
import transformers
from models.tiny import served, texts_of

from envelopes import RequestError
from envelopes.packed import _huggingface
from envelopes.packed._huggingface import recordings


def tone(rate, seconds=1):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


def encoded(samples, rate, format="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=format)
    return file.getvalue()


@pytest.mark.parametrize(
    ("format", "subtype", "rate"),
    [
        ("WAV", "PCM_U8", 8000),
        ("WAV", "ULAW", 8000),
        ("WAV", "PCM_16", 16000),
        ("WAV", "PCM_24", 96000),
        ("WAV", "FLOAT", 11025),
        ("FLAC", None, 44100),
        ("MP3", None, 22050),
        ("MP3", None, 48000),
        ("OGG", None, 48000),
    ],
)
def test_any_format_and_rate_gives_the_same_sound(format, subtype, rate):
    stereo = np.stack([1.5 * tone(rate), 0.5 * tone(rate)], 1)
    found = recordings.decoded("audio", 0, encoded(stereo, rate, format, subtype), 16000)
    assert len(found) == pytest.approx(16000, abs=100)
    np.testing.assert_allclose(found[800:15200], tone(16000)[800:15200], atol=0.03)


def test_a_recording_of_many_blocks_has_no_seams():
    found = recordings.decoded("audio", 0, encoded(tone(48000, 50), 48000, "MP3"), 16000)
    np.testing.assert_allclose(found[800:-800], tone(16000, 50)[800:-800], atol=0.03)


def muxed(samples, format, codec, **options):
    """By FFmpeg, at 48,000 samples a second."""
    with av.open(file := io.BytesIO(), "w", format, options=options) as container:
        stream = container.add_stream(codec, 48000, layout="mono", options={"abr": "1"} if codec == "mp3" else {})
        frame = av.AudioFrame.from_ndarray(samples.astype("float32")[None], "flt", "mono")
        frame.rate, frame.pts = 48000, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


@pytest.mark.parametrize(
    ("format", "codec", "options", "copies"),
    [("mp3", "mp3", {"write_xing": "0"}, 1), ("mp3", "mp3", {}, 2), ("mp4", "aac", {}, 1), ("webm", "libopus", {}, 1)],
    ids=["an MP3 that states no length", "two MP3s joined", "M4A", "WebM"],
)
def test_a_recording_is_read_to_its_end(format, codec, options, copies):
    noise_then_silence = np.pad(np.random.default_rng(0).uniform(-0.5, 0.5, 48000), (0, 4 * 48000))
    found = recordings.decoded("audio", 0, muxed(noise_then_silence, format, codec, **options) * copies, 16000)
    assert len(found) / 16000 == pytest.approx(5 * copies, abs=0.2)


def test_a_playlist_does_not_open_the_files_that_it_names(tmp_path, monkeypatch):
    (tmp_path / "private.wav").write_bytes(encoded(tone(16000), 16000))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RequestError, match="is not a recording"):
        recordings.decoded("audio", 0, b"ffconcat version 1.0\nfile private.wav\n", 16000)


def test_a_wav_file_from_a_pipe_does_not_know_its_size():
    file = bytearray(encoded(tone(16000), 16000))
    file[4:8] = file[40:44] = b"\xff" * 4
    assert len(recordings.decoded("audio", 0, bytes(file), 16000)) == 16000


def test_a_title_need_not_be_utf8():
    file = io.BytesIO()
    with soundfile.SoundFile(file, "w", 16000, 1, format="WAV") as writer:
        writer.title = "Cafe!"
        writer.write(tone(16000))
    in_latin1 = file.getvalue().replace(b"Cafe!", b"Caf\xe9!")
    assert b"Caf\xe9!" in in_latin1
    assert len(recordings.decoded("audio", 0, in_latin1, 16000)) == 16000


def first_half(file):
    return file[: len(file) // 2]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "is not a recording"),
        (b"UklGRg==", "mark base64"),
        (b"my talk.mp3", "not its name or address"),
        (first_half(encoded(tone(16000), 16000)), "cut short"),
        (first_half(encoded(tone(16000, 5), 16000, "FLAC")), "damaged|cut short"),
        (first_half(encoded(tone(16000, 5), 16000, "MP3")), "cut short"),
        (encoded(tone(16000, 0), 16000), "less than 0.1 seconds"),
        (encoded(tone(16000) * np.nan, 16000, subtype="FLOAT"), "not numbers"),
        (encoded(tone(1, 100), 1), "has 1 samples a second"),
        (encoded(np.zeros(3601_000, "int16"), 1000, "FLAC"), "too long"),
    ],
    ids=["empty", "base64", "name", "half WAV", "half FLAC", "half MP3", "no sound", "NaN", "slow", "long"],
)
def test_a_broken_recording_is_the_callers_fault(file, cause):
    with pytest.raises(RequestError, match=f"'audio': element 3 .*({cause})"):
        recordings.decoded("audio", 3, file, 16000)


@pytest.fixture
def ctc(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    convolutions = {"conv_dim": (8, 8), "conv_stride": (40, 40), "conv_kernel": (40, 40)}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes, **convolutions, vocab_size=6)).eval()
    (tmp_path / "vocab.json").write_text(json.dumps(dict(zip(["<pad>", "<unk>", *"|ABC"], range(6)))))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json")
    model.save_pretrained(tmp_path)
    transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer).save_pretrained(tmp_path)
    return tmp_path


def test_a_transcript_is_the_pipelines_also_past_30_seconds(ctc):
    pipeline = transformers.pipeline("automatic-speech-recognition", str(ctc))
    short, long = (np.random.default_rng(0).uniform(-1, 1, 16000 * seconds).astype("float32") for seconds in (3, 70))
    files, handler = [encoded(one, 16000, subtype="FLOAT") for one in (short, long)], served(ctc, "speech-to-text-ctc")
    found = texts_of(handler.infer({"audio": files})["text"])
    assert found == [pipeline(short)["text"].strip(), pipeline(long, chunk_length_s=30)["text"].strip()]
    assert len(found[1]) > 10 * len(found[0]) > 0
    handler.assert_same_in_batch([{"audio": files[:1]}, {"audio": [b"\xff"]}, {"audio": files}])
    with pytest.raises(AssertionError, match=r"400.*'language' is not supported"):
        handler.infer({"audio": files}, {"language": "de"})


def test_a_missing_library_names_its_extra(ctc, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, recordings.__name__)
    monkeypatch.delattr(_huggingface, "recordings")
    with pytest.raises(ValueError, match=r"needs av; install .* \[speech\] extra"):
        served(ctc, "speech-to-text-ctc")
