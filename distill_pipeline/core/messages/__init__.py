"""Conversations as typed messages: their types, and their conversion from and to chat formats."""
