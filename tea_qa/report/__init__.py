"""Tables, intervals and plots from finished runs. Nothing here imports torch."""
