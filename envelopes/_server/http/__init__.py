"""A thin HTTP/1.1 server on httptools. It knows requests, limits and slow callers, and no routes or models."""
