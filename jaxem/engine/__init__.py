"""The drivers: the pure loop, and `fit`, which runs it over restarts, precisions and data."""
