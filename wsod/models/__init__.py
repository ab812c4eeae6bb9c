"""Detector architectures, and the model directory that stores a trained one."""
