"""Machine translation of corpora: sentence by sentence, checked, and cached on disk."""
