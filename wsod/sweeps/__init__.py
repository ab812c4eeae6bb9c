"""Sweeps: trials, their search, and their report."""
