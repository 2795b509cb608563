"""Speed against stock Transformers, and the quality of answer projection."""
