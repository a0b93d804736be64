"""The connection to the server. It carries frames and knows nothing of models."""
