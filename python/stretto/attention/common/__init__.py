"""What all attention backends share: their interfaces, checks and calls of the kernels."""
