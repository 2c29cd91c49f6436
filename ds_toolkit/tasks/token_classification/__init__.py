"""Token classification, such as the recognition of named entities: each word of a text gets a tag."""
