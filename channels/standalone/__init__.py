"""What is behind a Channel or a TcpChannel, neither of which needs a graph."""
