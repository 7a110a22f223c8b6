"""What rests on the private names of other libraries or on the operating system, each with its reason."""
