"""Many small, unlike jobs, on which the default algorithm is set against `fedavg`."""
