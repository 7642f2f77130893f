"""The secure computation benchmark."""
