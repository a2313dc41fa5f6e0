"""`tpuchat selftest` tests a host by running randomly initialized models on the real engine."""
