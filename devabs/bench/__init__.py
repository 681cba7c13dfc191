"""``devabs bench``: devabs beside eager and torch.compile, interleaved in one run, with outputs checked."""
