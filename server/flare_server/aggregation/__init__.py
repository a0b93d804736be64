"""From a round's updates to the next global model, with no disk and no devices."""
