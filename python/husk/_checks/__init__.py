"""What `husk.check` works with."""
