"""Retry and thread limits shared by actors, training workers and sweep trials."""

MAX_RETRIES = 3


def limit_threads(cpus: float) -> None:
    """Size the thread pools of this process for an allocation of ``cpus`` CPUs."""
    import cv2
    import torch

    torch.set_num_threads(max(int(cpus), 1))
    cv2.setNumThreads(1)  # OpenCV is already called from several threads
