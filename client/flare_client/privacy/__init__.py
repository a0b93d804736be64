"""Private training: per-example gradients, their noise, and the ledger of what is spent."""
