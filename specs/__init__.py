"""The built-in specs: small wirings here, published models in `published`."""
