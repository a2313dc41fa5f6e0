import gc

# Every test process imports torch and transformers, and collecting garbage less often takes a fifth off that.
gc.set_threshold(50_000)
