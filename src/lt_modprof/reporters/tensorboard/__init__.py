"""For TensorBoard: our Modules tab, and the events that the stock profiler tab needs."""
