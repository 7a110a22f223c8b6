"""Code that depends on other libraries' private names or on the operating system. Each use gives its reason."""
