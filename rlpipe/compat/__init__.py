"""Every private name of another library, each with its reason."""
