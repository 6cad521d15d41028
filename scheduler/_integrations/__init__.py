"""Front doors for other systems. They reach the workers through `Client`."""
