"""Metrics, figures and the report: the only package that reads ground-truth boxes."""
