"""HTTP: a thin server on httptools, and what routes are made of. The routes themselves are elsewhere."""
