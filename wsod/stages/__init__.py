"""Cached, resumable steps over a data set, and the context in which they run."""
