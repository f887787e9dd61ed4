"""The built-in agents. Each is loaded as a user's agent file is."""
