"""flare-fl beside Flower and NVIDIA FLARE. docs/comparison.md has the method."""
