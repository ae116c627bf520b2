"""Embeds each line's list of texts with fastembed, and writes the vectors. Its argument is the model's folder."""

import json
import sys

import numpy as np
from fastembed import TextEmbedding

model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=sys.argv[1], cache_dir=sys.argv[1])
for line in sys.stdin:
    sys.stdout.buffer.write(np.array(list(model.embed(json.loads(line))), "<f4").tobytes())
    sys.stdout.flush()
