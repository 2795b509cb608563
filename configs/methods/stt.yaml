# Table 1: standard translate-train.
method: stt
