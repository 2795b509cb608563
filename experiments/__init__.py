"""The paper's tables and figures, each as one command. The Makefile's targets call these."""
