"""Load an encoder, and run it fast."""
