"""Channel and TcpChannel, which need neither a graph nor Ray."""
