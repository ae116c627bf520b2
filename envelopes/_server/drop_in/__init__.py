"""`--drop-in`: takes a config.properties as `torchserve --start` would."""
