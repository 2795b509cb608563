# Table 3: TEA with pairs made anew. Add --pivot.
method: tea
backtranslation_file: null
