# Table 1: TEA.
method: tea
