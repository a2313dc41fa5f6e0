"""The checks of `tpuchat check`, with a module for each subject. None needs a chip or the whole model in memory."""
