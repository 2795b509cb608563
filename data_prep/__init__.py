"""Makes corpora: downloads them, translates them and finds the answers again."""
