"""Running the engine as a tensor-parallel group: starting the ranks, keeping them in step and watching them."""
