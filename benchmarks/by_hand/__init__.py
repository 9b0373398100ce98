"""The workloads as loops in plain JAX. Each has `begin(key) -> state` and `step(state) -> state`."""
