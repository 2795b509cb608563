# Table 2 (3): translations take the extra layer, and originals skip it.
method: tea
projection: top
