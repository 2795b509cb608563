# Table 2 (1): STT with TEA's extra data, labelled.
method: stt
labelled_backtranslations: add
