"""Deep reinforcement learning in PyTorch, one self-contained script per algorithm."""
