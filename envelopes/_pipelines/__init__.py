"""Models that call models: what a handler holds, and the ways by which its calls reach their part."""
