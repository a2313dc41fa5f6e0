"""`tpuchat selftest` proves a host by running random models of its own on the real engine."""
