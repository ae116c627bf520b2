"""The tasks that read texts and generate none, each against calling its model or its pipeline directly."""

import json

import numpy as np
import pytest
import torch
import transformers
from models.tiny import BERT, TEXTS, WORDS, alone, saved, served, texts_of
from sentence_transformers import CrossEncoder

NLI = {0: "contradiction", 1: "neutral", 2: "entailment"}


def test_a_classifier_answers_each_text_of_a_batch_as_alone(tmp_path):
    model, tokenizer = saved(tmp_path, "BertForSequenceClassification")
    handler = served(tmp_path, "text-classification")
    found = handler.infer({"text": TEXTS * 10})
    logits = torch.cat([alone(model, tokenizer, text).logits for text in TEXTS * 10])
    np.testing.assert_allclose(found["logits"], logits, atol=1e-5)
    np.testing.assert_allclose(found["score"], logits.softmax(1).amax(1), atol=1e-5)
    assert found["label"].tolist() == [b"LABEL_%d" % index for index in logits.argmax(1)]
    nothing = np.array([], object)
    handler.assert_same_in_batch([{"text": ["dull"]}, {"text": [b"\xff"]}, {"text": nothing}, {"text": TEXTS}])
    for texts, cause in [([b"a", b"\xff"], "element 1 is not UTF-8"), (nothing, "has no elements")]:
        with pytest.raises(AssertionError, match=f"400.*{cause}"):
            handler.infer({"text": texts})


def test_a_parameter_that_the_model_does_not_know_is_refused(tmp_path):
    saved(tmp_path, "BertForSequenceClassification")
    handler = served(tmp_path, "text-classification")
    assert handler.infer({"text": ["a"]}, {"priority": 1, "timeout": 10**7, "temperature": 0})["logits"].shape == (1, 2)
    for name, value in [("my_knob", 2), ("temperature", 0.5), ("candidate_labels", "a,b"), ("truncation", False)]:
        with pytest.raises(AssertionError, match=f"400.*'{name}' is not supported"):
            handler.infer({"text": ["a"]}, {name: value})


def test_a_long_text_is_cut_to_the_positions_that_roberta_can_use(tmp_path):
    config = transformers.RobertaConfig(**BERT, pad_token_id=0)
    model, tokenizer = saved(tmp_path, "RobertaForSequenceClassification", config)
    found = served(tmp_path, "text-classification").infer({"text": TEXTS[3:]})
    expected = model(**tokenizer(TEXTS[3], truncation=True, max_length=31, return_tensors="pt")).logits
    np.testing.assert_allclose(found["logits"], expected, atol=1e-5)


def test_a_reranker_scores_pairs_or_one_query_with_many_documents(tmp_path):
    config = transformers.BertConfig(**BERT, num_labels=1, problem_type="regression")
    saved(tmp_path / "bare", "BertForSequenceClassification", config)
    library = CrossEncoder(str(tmp_path / "bare"))
    library.save(str(tmp_path), create_model_card=False)
    handler = served(tmp_path, "reranking")
    expected = [library.predict([("a film", document)])[0] for document in TEXTS]
    for queries in (["a film"], ["a film"] * len(TEXTS)):
        np.testing.assert_allclose(handler.infer({"text": queries, "text_pair": TEXTS})["score"], expected, atol=1e-5)
    sizes = [(1, 3), (2, 2), (1, 1), (2, 3)]
    handler.assert_same_in_batch([{"text": TEXTS[:first], "text_pair": TEXTS[-second:]} for first, second in sizes])
    with pytest.raises(AssertionError, match=r"400.*'text' has 2 texts, but 'text_pair' has 3"):
        handler.infer({"text": TEXTS[:2], "text_pair": TEXTS[:3]})


@pytest.mark.parametrize(("name", "kind"), [("my-reranker", "reranking"), ("toxicity", "text-classification")])
def test_one_label_alone_does_not_make_a_reranker(tmp_path, name, kind):
    saved(tmp_path / name, "BertForSequenceClassification", transformers.BertConfig(**BERT, num_labels=1))
    assert served(tmp_path / name, kind).infer({"text": ["a"], "text_pair": ["a"]})["score"].shape == (1,)


@pytest.mark.parametrize("classes", [NLI, {0: "ENTAILMENT", 1: "not_entailment"}])
def test_zero_shot_scores_are_the_pipelines(tmp_path, classes):
    config = transformers.BertConfig(**BERT, id2label=classes, label2id={v: k for k, v in classes.items()})
    model, tokenizer = saved(tmp_path, "BertForSequenceClassification", config)
    pipeline = transformers.pipeline("zero-shot-classification", model, tokenizer=tokenizer)
    handler, texts = served(tmp_path, "text-classification"), [text for text in TEXTS if text]
    for parameters in [
        {"candidate_labels": "fine,dull, a film"},
        {"candidate_labels": "fine, dull", "multi_label": True, "hypothesis_template": "a {} film"},
        {"candidate_labels": "dull"},
    ]:
        found, expected = handler.infer({"text": texts}, parameters), pipeline(texts, **parameters)
        assert list(map(texts_of, found["labels"])) == [one["labels"] for one in expected]
        assert texts_of(found["label"]) == [one["labels"][0] for one in expected]
        np.testing.assert_allclose(found["scores"], [one["scores"] for one in expected], atol=1e-5)
    body = {"instances": [{"text": "a film"}], "parameters": {"candidate_labels": ["fine, dull", "is"]}}
    assert sorted(handler.send(body).json()["predictions"][0]["labels"]) == ["fine, dull", "is"]
    found = handler.infer({"text": ["a film"]}, {"candidate_labels": '["fine, dull", "is"]'})
    assert sorted(texts_of(found["labels"][0])) == ["fine, dull", "is"]
    for parameters, cause in [
        ({"candidate_labels": " "}, "at least one label"),
        ({"candidate_labels": 1}, "must be a text or a list"),
        ({"candidate_lables": "a"}, "is not supported"),
        ({"candidate_labels": "a", "hypothesis_template": "{:99999999999}"}, "must hold {} once"),
        ({"candidate_labels": "a " * 40}, "no room for the text"),
    ]:
        with pytest.raises(AssertionError, match=f"400.*{cause}"):
            handler.infer({"text": ["a"]}, parameters)


def test_a_mask_is_filled(tmp_path):
    model, tokenizer = saved(tmp_path, "BertForMaskedLM")
    handler = served(tmp_path, "fill-mask")
    found = handler.infer({"text": ["a fine fine [MASK]", "[MASK] film"]})
    scores, ids = alone(model, tokenizer, "[MASK] film").logits[0, 1].softmax(0).topk(5)
    np.testing.assert_allclose(found["score"][1], scores, atol=1e-5)
    assert found["token"][1].tolist() == [WORDS[id].encode() for id in ids]
    assert handler.infer({"text": ["[MASK] film"]}, {"top_k": 2})["token"].tolist() == [found["token"][1, :2].tolist()]
    with pytest.raises(AssertionError, match=r"400.*must hold \[MASK\] once"):
        handler.infer({"text": ["a film"]})


def test_entities_are_the_pipelines(tmp_path):
    model, tokenizer = saved(tmp_path, "BertForTokenClassification")
    pipeline = transformers.pipeline("ner", model, tokenizer=tokenizer, aggregation_strategy="simple")
    handler = served(tmp_path, "token-classification")
    found = handler.send({"instances": [{"text": text} for text in TEXTS]}).json()["predictions"]
    assert [entity["word"] for entity in found[0]] == [entity["word"] for entity in pipeline(TEXTS[0])] != []
    assert found[2] == []
    with pytest.raises(AssertionError, match=r"400.*in parts of at most 100,000"):
        handler.infer({"text": ["a " * 50_001]})


def test_entities_are_found_once_each_to_the_end_of_a_long_text(tmp_path):
    config = transformers.BertConfig(**{**BERT, "num_hidden_layers": 0}, id2label={0: "O", 1: "B-WORK"})
    model, _ = saved(tmp_path, "BertForTokenClassification", config)
    embeddings = model.bert.embeddings
    for weights in (*model.classifier.parameters(), *(table.weight for table in list(embeddings.children())[:3])):
        weights.zero_()
    embeddings.word_embeddings.weight[WORDS.index("film"), 0] = model.classifier.weight[1, 0] = 1
    model.save_pretrained(tmp_path)
    text = "a fine dull film is " * 50 + "film"
    handler = served(tmp_path, "token-classification")
    (found,) = handler.infer({"text": [text]})["entities"]
    assert [entity["start"] for entity in json.loads(found)] == [*range(12, 1000, 20), 1000]
    (one_entity,) = handler.send({"instances": [{"text": "film"}]}).json()["predictions"]
    assert [entity["word"] for entity in one_entity] == ["film"]


def best_span(model, tokenizer, question, context):
    """Tries every span of a context that fits the model."""
    tokens = tokenizer(question, context, return_offsets_mapping=True, return_tensors="pt")
    offsets, places = tokens.pop("offset_mapping")[0], [at for at, part in enumerate(tokens.sequence_ids()) if part]
    result = model(**tokens)
    starts, ends = (logits[0, [0, *places]].softmax(0)[1:] for logits in (result.start_logits, result.end_logits))
    score, first, last = max((starts[i] * ends[j], i, j) for j in range(len(places)) for i in range(j + 1))
    return float(score), int(offsets[places[first], 0]), int(offsets[places[last], 1])


def test_a_question_is_answered_by_the_likeliest_span(tmp_path):
    model, tokenizer = saved(tmp_path, "BertForQuestionAnswering")
    handler = served(tmp_path, "question-answering")
    questions, context = ["is a film fine", "dull", "this example"], "🙂 This FILM is a fine, dull example."
    found = handler.infer({"question": questions, "context": [context]})
    scores, starts, ends = zip(*(best_span(model, tokenizer, question, context) for question in questions))
    assert texts_of(found["answer"]) == [context[start:end] for start, end in zip(starts, ends)]
    assert (found["start"].tolist(), found["end"].tolist()) == (list(starts), list(ends))
    np.testing.assert_allclose(found["score"], scores, atol=1e-5)
    bad = [("a", " ", "no tokens"), ("", "a", "must be a question"), ("a " * 17, "a", "of 1 to 16 tokens")]
    for question, text, cause in bad:
        with pytest.raises(AssertionError, match=f"400.*{cause}"):
            handler.infer({"question": [question], "context": [text]})
    handler.assert_same_in_batch([{"question": ["a"], "context": [text]} for text in TEXTS])


def test_an_answer_is_found_past_the_models_length_or_declined(tmp_path):
    model, _ = saved(tmp_path, "BertForQuestionAnswering", transformers.BertConfig(**{**BERT, "num_hidden_layers": 0}))
    embeddings = model.bert.embeddings
    for weights in (*model.qa_outputs.parameters(), *(table.weight for table in list(embeddings.children())[:3])):
        weights.zero_()
    # "fine" starts an answer and "film" ends it. Failing those, the first token says that there is none.
    for axis, word in enumerate(["fine", "film", "[CLS]"]):
        embeddings.word_embeddings.weight[WORDS.index(word), axis] = 1
    model.qa_outputs.weight[:, :3] = torch.tensor([[6.0, 0, 3], [0, 6, 3]])
    model.save_pretrained(tmp_path)
    contexts = ["a dull " * 100 + "fine dull film" + " is" * 50, "a dull " * 100]
    inputs = {"question": ["this"], "context": contexts}
    found = served(tmp_path, "question-answering").infer(inputs, {"handle_impossible_answer": True})
    assert (texts_of(found["answer"]), found["start"].tolist()) == (["fine dull film", ""], [700, 0])
