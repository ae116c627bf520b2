"""A BaseHandler in the way of TorchServe's vision handlers, with a TorchScript model and explanations."""

import base64
import io

import numpy as np
import torch
from PIL import Image
from ts.torch_handler import base_handler


class Pictures(base_handler.BaseHandler):
    def preprocess(self, rows):
        files = [row.get("data") or row.get("body") for row in rows]
        pictures = [Image.open(io.BytesIO(base64.b64decode(one) if isinstance(one, str) else one)) for one in files]
        return torch.stack(
            [torch.tensor(np.array(one.convert("RGB")) / 255).permute(2, 0, 1) for one in pictures]
        ).float()

    def get_insights(self, pictures, raw, target=0):
        return [{"brightness": pictures.mean().item(), "target": target}]

    def describe_handle(self):
        return {"takes": "a picture"}
