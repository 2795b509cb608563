# Table 2 (4): the extra layer without its attention.
method: tea
projection_layer: mlp
