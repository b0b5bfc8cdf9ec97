import jax

# For the tests of sharding. Work that names no sharding runs on the first device, as it would with only one.
jax.config.update("jax_num_cpu_devices", 4)
