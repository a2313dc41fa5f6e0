"""Every process that runs a model has to order a set of strings in the same way.

Some models, such as Gemma, loop over one in their forward pass. With Python's random seed, two ranks would trace
different programs, and a restart would miss the compile cache. Python reads the seed only as it starts, so the parent
process sets it.
"""

VARIABLE, VALUE = "PYTHONHASHSEED", "0"
