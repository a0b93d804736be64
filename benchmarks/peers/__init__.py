"""flare-fl beside Flower and NVIDIA FLARE. docs/measurements/comparison.md has the method."""
