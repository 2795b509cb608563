# Table 1: FILTER. The translations must share their ids with the originals.
method: filter
