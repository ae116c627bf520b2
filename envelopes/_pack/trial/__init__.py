"""The part of packing that runs the model. It has a process of its own, whose working folder is the archive's."""
