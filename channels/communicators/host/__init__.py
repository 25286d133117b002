"""What the communicators that work in host memory share: buffers, reductions and algorithms."""
