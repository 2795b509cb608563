"""Loss terms. Each is a sum over one batch; the Trainer divides by the size of the whole update."""
