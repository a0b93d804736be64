"""Taking a model out of a run's folder, in a form that needs nothing of flare-fl."""
