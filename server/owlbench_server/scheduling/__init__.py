"""The threads, queues and memory limits around the towers."""
