"""Parsers of the requests and responses of model APIs, shared by the gateway and the log formats."""
