"""The gRPC layer under both clients: channels, retries and message serialization."""
