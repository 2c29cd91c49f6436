"""How the checks at start-up compare two passes of a model, so that rounding does not decide the result."""
