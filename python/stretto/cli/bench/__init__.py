"""The arguments of `stretto bench` and its subjects. The benchmarks themselves are in `stretto.bench`."""
