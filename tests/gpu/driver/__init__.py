"""The driver of `baton-gpu/check`. It needs only the standard library; some stages also use PyTorch."""
