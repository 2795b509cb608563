# Table 1: translate-train, then an epoch on the originals alone.
method: tst
