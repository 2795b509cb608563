# Appendix D: TEA with pairs from another translator. Add --translator.
method: tea
backtranslation_file: null
translation_model: null
