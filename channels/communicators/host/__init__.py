"""What the communicators that work in host memory share: everything but how bytes travel."""
