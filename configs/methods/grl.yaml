# Table 1: gradient reversal against a classifier of original and translated.
method: grl
