"""The model servers: what each one is, how it is doing, and the pool that holds them."""
