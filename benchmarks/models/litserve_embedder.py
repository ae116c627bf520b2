"""The same embedder on LitServe. Its arguments are the model, the batch size and the port."""

import sys
from typing import Any

import litserve
import torch
from transformers import AutoModel, AutoTokenizer


class Embedder(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self.tokenizer, self.model = AutoTokenizer.from_pretrained(self.name), AutoModel.from_pretrained(self.name)

    def decode_request(self, request: dict[str, str]) -> str:
        return request["text"]

    @torch.inference_mode()
    def predict(self, texts: Any) -> Any:
        tokens = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        summed = (self.model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
        embeddings = torch.nn.functional.normalize(summed).tolist()
        return embeddings[0] if isinstance(texts, str) else embeddings


if __name__ == "__main__":
    batch_size = int(sys.argv[2])
    api = Embedder(max_batch_size=batch_size, batch_timeout=0.005 if batch_size > 1 else 0)
    api.name = sys.argv[1]
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=1, timeout=False)
    server.run(host="127.0.0.1", port=int(sys.argv[3]), log_level="warning", generate_client_file=False)
