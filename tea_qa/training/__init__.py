"""Methods, losses and the Trainer."""
