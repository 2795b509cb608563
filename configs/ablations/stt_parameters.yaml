# Table 2 (2): STT with TEA's extra layer, for every row.
method: stt
projection: all
