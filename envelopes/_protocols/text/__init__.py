"""The protocols of text and speech models. A model speaks those that the names of its tensors fit."""
