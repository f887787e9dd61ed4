"""The gateway's HTTP server on loopback, for agents of any framework."""
