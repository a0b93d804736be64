"""What runs in nvflare's own environment."""
