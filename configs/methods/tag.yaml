# Table 1: a tag on translated rows.
method: tag
