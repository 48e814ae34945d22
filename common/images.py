"""`from common.images import Images`, to subclass. The code is in common/workloads/images/."""

from common.workloads.images.workload import Images, image_datasets, normalise

__all__ = ["Images", "image_datasets", "normalise"]
