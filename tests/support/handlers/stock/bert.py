"""A BaseHandler in the way of TorchServe's Hugging Face example, on a small seeded BERT."""

import torch
import transformers
from ts.torch_handler import base_handler


class Bert(base_handler.BaseHandler):
    def initialize(self, context):
        torch.manual_seed(0)
        config = transformers.BertConfig(vocab_size=256, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
        self.model, self.device = transformers.BertForSequenceClassification(config).eval(), "cpu"

    def preprocess(self, rows):
        texts = [row.get("data") or row.get("body") for row in rows]
        return torch.tensor([list(text.encode() if isinstance(text, str) else text) for text in texts])

    def postprocess(self, output):
        return output.logits.tolist()
