"""All that we use of Opacus."""

import logging

# Opacus sets up the root logger as it is imported, unless that has a handler already.
logging.root.addHandler(_stand_in := logging.NullHandler())
try:
    from opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent
    from opacus.optimizers import DPOptimizer
    from opacus.utils.uniform_sampler import UniformWithReplacementSampler
finally:
    logging.root.removeHandler(_stand_in)

__all__ = ["DPOptimizer", "UniformWithReplacementSampler", "compute_rdp", "get_privacy_spent"]
