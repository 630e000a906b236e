"""The HTTP API: one module a protocol, each translating to the service's one kind of request."""
