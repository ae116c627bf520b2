"""Reading recordings, and transcribing them: with a tiny Wav2Vec2, and with the smallest Whisper."""

import io
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
import soundfile
import torch
import transformers
from models.tiny import served, served_by_recipe, texts_of
from openai.types.audio import TranscriptionVerbose
from support.wire import form

from envelopes import RequestError
from envelopes.packed import _huggingface
from envelopes.packed._huggingface import recordings
from envelopes.packed._model import PackedModel


def recording(file):
    return recordings.Recording("'audio': element 3", file, 16000)


def heard(file):
    return recording(file).samples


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
    found = heard(encoded(stereo, rate, format, subtype))
    assert len(found) == pytest.approx(16000, abs=100)
    np.testing.assert_allclose(found[800:15200], tone(16000)[800:15200], atol=0.03)


def test_a_recording_of_many_blocks_has_no_seams():
    found = heard(encoded(tone(48000, 50), 48000, "MP3"))
    np.testing.assert_allclose(found[800:-800], tone(16000, 50)[800:-800], atol=0.03)


def muxed(samples, format, codec, rate=48000, layout="mono", start=0, gap=0, **options):
    """By FFmpeg. The clock begins at `start` seconds, and skips `gap` seconds halfway."""
    with av.open(file := io.BytesIO(), "w", format, options=options) as container:
        stream = container.add_stream(codec, rate, layout=layout, options={"abr": "1"} if codec == "mp3" else {})
        for at in range(0, len(samples), rate // 50):
            part = samples[None, at : at + rate // 50].astype("float32").repeat(len(stream.layout.channels), 0)
            frame = av.AudioFrame.from_ndarray(part, "fltp", layout)
            frame.rate, frame.pts = rate, at + rate * (start + gap * (2 * at >= len(samples)))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


WITH_A_CLOCK = [("webm", "libopus"), ("ogg", "libopus"), ("mp4", "aac"), ("matroska", "flac")]


@pytest.mark.parametrize(("start", "gap"), [(5, 0), (4000, 0), (0, 3), (5, 3)])
@pytest.mark.parametrize("how", WITH_A_CLOCK, ids=str)
def test_a_clock_may_start_late_or_have_a_gap_but_no_bytes_may_be_missing(how, start, gap):
    file = muxed(np.random.default_rng(0).uniform(-0.5, 0.5, 6 * 48000), *how, start=start, gap=gap)
    found = recording(file)
    assert (len(found.samples) / 16000, found.duration) == pytest.approx((6, 6 + gap), abs=0.1)
    assert found.span(1, 5) == pytest.approx({"start": 1, "end": 5 + gap}, abs=0.1)
    half = len(file) // 2
    for broken in (file[:half], file[:half] + bytes(half // 4) + file[half + half // 4 :]):
        with pytest.raises(RequestError, match=r"cut short|damaged|is not a recording"):
            recording(broken)


@pytest.mark.parametrize("how", [*WITH_A_CLOCK, ("mp3", "mp3"), ("flac", "flac"), ("wav", "pcm_s16le")], ids=str)
def test_the_format_may_change_midway(how):
    found = heard(muxed(tone(48000, 2), *how) + muxed(tone(24000, 2), *how, rate=24000, layout="stereo"))
    assert len(found) / 16000 == pytest.approx(4, abs=0.15)
    assert [np.abs(np.fft.rfft(found[at : at + 16000])).argmax() for at in (8000, 40000)] == [440, 440]


@pytest.mark.parametrize(
    ("format", "codec", "options", "copies"),
    [("mp3", "mp3", {"write_xing": "0"}, 1), ("mp3", "mp3", {}, 2), ("mp4", "aac", {}, 1), ("webm", "libopus", {}, 1)],
    ids=["an MP3 that states no length", "two MP3s joined", "M4A", "WebM"],
)
def test_a_recording_is_read_to_its_end(format, codec, options, copies):
    noise_then_silence = np.pad(np.random.default_rng(0).uniform(-0.5, 0.5, 48000), (0, 4 * 48000))
    found = heard(muxed(noise_then_silence, format, codec, **options) * copies)
    assert len(found) / 16000 == pytest.approx(5 * copies, abs=0.2)


def test_a_playlist_does_not_open_the_files_that_it_names(tmp_path, monkeypatch):
    (tmp_path / "private.wav").write_bytes(encoded(tone(16000), 16000))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RequestError, match="is not a recording"):
        heard(b"ffconcat version 1.0\nfile private.wav\n")


def test_a_wav_file_from_a_pipe_does_not_know_its_size():
    file = bytearray(encoded(tone(16000), 16000))
    file[4:8] = file[40:44] = b"\xff" * 4
    assert len(heard(bytes(file))) == 16000


def test_a_title_need_not_be_utf8():
    file = io.BytesIO()
    with soundfile.SoundFile(file, "w", 16000, 1, format="WAV") as writer:
        writer.title = "Cafe!"
        writer.write(tone(16000))
    in_latin1 = file.getvalue().replace(b"Cafe!", b"Caf\xe9!")
    assert b"Caf\xe9!" in in_latin1
    assert len(heard(in_latin1)) == 16000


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
        heard(file)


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


def transcription(handler, file, **fields):
    sent = [("file", "audio/wav", file), *((name, "", value.encode()) for name, value in fields.items())]
    return form(handler, sent, {"envelopes-dialect": "openai-transcriptions"})


def test_a_ctc_models_words_have_the_pipelines_times(ctc):
    sound = np.random.default_rng(0).uniform(-1, 1, 16000 * 20).astype("float32")
    expected = transformers.pipeline("automatic-speech-recognition", str(ctc))(sound, return_timestamps="word")
    file, handler = encoded(sound, 16000, subtype="FLOAT"), served(ctc, "speech-to-text-ctc")
    found = transcription(handler, file, response_format="verbose_json", timestamp_granularities="word").json()
    words = [(one["text"], *one["timestamp"]) for one in expected["chunks"]]
    assert [(one["word"], one["start"], one["end"]) for one in found["words"]] == words != []
    assert "".join(one["text"] for one in found["segments"]).split() == found["text"].split()
    assert len(found["segments"]) > 2


def test_a_ctc_model_pauses_between_windows(ctc, monkeypatch):
    handler, pauses = served(ctc, "speech-to-text-ctc"), []
    monkeypatch.setattr(PackedModel, "_pause", lambda _: pauses.append(1))
    for seconds, count in [(3, 0), (70, 2)]:
        handler.infer({"audio": [encoded(tone(16000, seconds), 16000)]})
        assert len(pauses) == count


def test_a_language_model_is_refused_but_the_last_releases_archive_loads(ctc):
    for path in ctc.glob("*processor_config.json"):
        path.write_text(path.read_text().replace('"Wav2Vec2Processor"', '"Wav2Vec2ProcessorWithLM"'))
    with pytest.raises(ValueError, match=r"language model.*--handler"):
        served(ctc, "speech-to-text-ctc")
    released = served_by_recipe(ctc, {"format_version": 1, "kind": "speech-to-text-ctc"})
    assert released.infer({"audio": [encoded(tone(16000), 16000)]})["text"].shape == (1,)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    for part in (model, processor):
        part.save_pretrained(folder)
    handler = served(folder, "speech-to-text-whisper")

    def directly(samples, **how):
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * 16000 else {}
        features = processor(samples, sampling_rate=16000, return_tensors="pt", return_attention_mask=True, **whole)
        torch.manual_seed(3)
        return processor.decode(model.generate(**features, **how)[0], skip_special_tokens=True).strip()

    def transcribed(samples, **parameters):
        return handler.infer({"audio": [encoded(samples, 16000, subtype="FLOAT")]}, parameters)["text"][0].decode()

    story = heard(Path(__file__).with_name("fixtures").joinpath("story.ogg").read_bytes())
    return SimpleNamespace(**locals())


def test_whisper_answers_as_generate_does(whisper):
    start, prompt_ids = whisper.story[:48000], whisper.processor.get_prompt_ids("THE FERRY", return_tensors="pt")
    plain = whisper.directly(start)
    assert whisper.transcribed(start) == plain
    found = whisper.transcribed(start, prompt="THE FERRY", language="English", temperature=0.3, seed=3)
    assert found == whisper.directly(start, prompt_ids=prompt_ids, language="en", temperature=0.3) != plain
    for name, value in [("language", "Klingon"), ("task", "sing"), ("prompt", "a " * 300), ("temperature", -1)]:
        with pytest.raises(AssertionError, match=f"400.*parameter '?{name}"):
            whisper.transcribed(start, **{name: value})


def test_whisper_follows_its_saved_settings(whisper, tmp_path):
    start, settings = whisper.story[:48000], {"num_beams": 2, "language": "de", "max_new_tokens": 6}
    shutil.copytree(whisper.folder, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    found = served(tmp_path, "speech-to-text-whisper").infer({"audio": [encoded(start, 16000, subtype="FLOAT")]})
    assert texts_of(found["text"]) == [whisper.directly(start, **settings)]


def test_whispers_times_are_the_pipelines_past_30_seconds_though_others_pass(whisper, monkeypatch):
    file, start, passed = encoded(whisper.story, 16000, subtype="FLOAT"), whisper.story[:32000], []

    def pause(task):
        parameters = {"envelopes.timestamps": "word"} if passed else {}
        passed.extend(
            task.predict({"audio": np.array([encoded(start, 16000, subtype="FLOAT")], object)}, parameters)["text"]
        )

    monkeypatch.setattr(PackedModel, "_pause", pause)
    reply = transcription(whisper.handler, file, response_format="verbose_json", timestamp_granularities="word")
    found = TranscriptionVerbose.model_validate(reply.json())
    pipeline = transformers.pipeline("automatic-speech-recognition", str(whisper.folder))
    expected = pipeline(whisper.story, return_timestamps="word", num_beams=1)
    assert (found.text, found.language) == (expected["text"].strip(), "english")
    assert found.duration == pytest.approx(len(whisper.story) / 16000, abs=0.001)
    assert [one.word for one in found.words] == [one["text"].strip() for one in expected["chunks"]]
    times = [one["timestamp"] for one in expected["chunks"]]
    np.testing.assert_allclose([(one.start, one.end) for one in found.words], times, atol=0.02)
    assert "".join(one.text for one in found.segments).strip() == found.text == whisper.transcribed(whisper.story)
    assert (passed[0], len(passed)) == (whisper.directly(start), 2)
    assert "last word" in found.text
    assert found.segments[-1].end > 35 > found.segments[-1].seek / 100 > 20
    assert all(-1 < one.avg_logprob < 0 and one.no_speech_prob < 0.3 for one in found.segments)


def test_whisper_knows_silence_and_keeps_within_the_recording(whisper):
    found = transcription(whisper.handler, encoded(np.zeros(16000), 16000), response_format="verbose_json").json()
    assert {(one["no_speech_prob"] > 0.5, one["end"] <= 1) for one in found["segments"]} == {(True, True)}


def test_a_missing_library_names_its_extra(ctc, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, recordings.__name__)
    monkeypatch.delattr(_huggingface, "recordings")
    with pytest.raises(ValueError, match=r"needs av; install .* \[speech\] extra"):
        served(ctc, "speech-to-text-ctc")
