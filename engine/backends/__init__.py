"""One class for each kind of device. Code outside this package never asks which device it is on."""
