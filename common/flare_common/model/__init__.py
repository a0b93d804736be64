"""A model as one flat vector of weights: its layout, its copies and their digests."""
