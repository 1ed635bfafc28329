"""This host's accelerators, as Ray counts them."""

import os


def count_gpus() -> int:
    """Returns how many NVIDIA GPUs this process may use."""
    try:
        from ray._private.accelerators import NvidiaGPUAcceleratorManager

        count = int(NvidiaGPUAcceleratorManager.get_current_node_num_accelerators())
    except Exception:  # as ray.util.spark does
        return 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return count
    return min(count, len([device for device in visible.split(",") if device.strip()]))
