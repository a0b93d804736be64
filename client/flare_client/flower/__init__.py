"""Flower apps as the learner, and Flower's nodes as the link."""
