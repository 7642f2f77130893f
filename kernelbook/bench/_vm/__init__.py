"""The graph VM's benchmark."""
