# Table 2 (5): squared error in place of the cosine distance.
method: tea
map_loss: mse
