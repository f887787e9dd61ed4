"""Images: their `references` in a conversation, their `collection` by a parser, their `store` and their `decoding`."""
