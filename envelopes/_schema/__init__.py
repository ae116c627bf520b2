"""What a model takes and gives: declared, inferred from samples, enforced and rendered."""
