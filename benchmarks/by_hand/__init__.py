"""The workloads as loops in plain JAX. Each has `begin(key)` and `step(state)`."""
